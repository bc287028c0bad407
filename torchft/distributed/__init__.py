"""This package sets up a job's processes, their devices and their groups, and shards a model over them."""
