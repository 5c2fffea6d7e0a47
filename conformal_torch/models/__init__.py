"""Runs a model to get its outputs."""
