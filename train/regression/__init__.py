"""A multi-output regressor on a table of numbers."""
