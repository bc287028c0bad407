"""This package has faster versions of torchft.model. selection.py uses each only if it passes its check."""
