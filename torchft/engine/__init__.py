"""What an algorithm does with a live model: forward and backward passes, updates, sampling and evaluation."""
