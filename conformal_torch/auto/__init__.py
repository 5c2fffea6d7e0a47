"""The score that chooses among the others."""
