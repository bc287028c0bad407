"""Work on a run: its inputs, its model, its export."""
