"""The one evaluation behind Python, the callback, the metrics, the command and the report."""
