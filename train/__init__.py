"""Reference training: a text classifier and a regressor that end calibrated. See docs/training.md."""
