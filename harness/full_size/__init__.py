"""Full-size jobs on the simulated GPU.

`parts` lists and starts the jobs, `measure` counts what one asks of the device, `paper` turns the counts into
a time, and `judge` says which counts are too high.
"""
