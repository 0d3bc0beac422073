"""These modules show a selection: in Python, as pages and as charts."""
