"""Checkpoints that survive a kill at any instant, and load on any number of ranks."""
