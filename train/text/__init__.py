"""A multi-label text classifier on a transformers encoder."""
