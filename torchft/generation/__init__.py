"""Generating replies with a model, and scoring them."""
