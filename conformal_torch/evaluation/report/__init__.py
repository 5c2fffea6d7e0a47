"""The report of an evaluation: one HTML page, with no script and nothing to fetch."""
