"""The paper's figures as Vega-Lite specifications, for the dashboard, the report and export.

Users' names appear only as values and titles, never as fields or in expressions.
"""

MOST_METRICS = 24
MOST_DOTS = 50  # in a cell of the grid; more would only hide one another
