"""Processes: starting them, joining them in a mesh, and sharding a model over it."""
