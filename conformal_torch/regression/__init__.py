"""Regions for multi-output regression: ellipsoids and boxes."""
