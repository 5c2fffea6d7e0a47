"""Sets of whole label combinations for multi-label classifiers."""
