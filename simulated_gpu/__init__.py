"""A simulated GPU, on which torch's real CUDA code runs without a card. See docs/simulated-gpu.md.

Outside the simulation, `environment` makes the variables that put a process inside it. Inside, `library`
reads what the device has been asked to do.
"""
