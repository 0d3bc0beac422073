"""From a table of metrics to a recommendation and the paper's three picks."""
