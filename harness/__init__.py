"""The code that both tests/ and benchmarks/ need, so that neither imports the other.

It starts ranks and servers, disturbs runs, and measures their memory. It is not in the wheel.
"""
