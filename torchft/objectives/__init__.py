"""What a run learns by: one whole algorithm in each file, on top of the engine."""
