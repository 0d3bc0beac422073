"""From a table of metrics to a recommendation and the paper's three picks."""

from histopick.selection.budget import suggest
from histopick.selection.selecting import select

__all__ = ["select", "suggest"]
