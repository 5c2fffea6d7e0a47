"""A score that is a joint model of the label combination, fitted on held-out outputs."""
