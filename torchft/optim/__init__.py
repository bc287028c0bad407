"""This package holds the optimizers, the learning rate schedule and fp16's loss scaling."""
