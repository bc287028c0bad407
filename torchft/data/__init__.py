"""Files -> records -> tokenized examples -> cache -> step plan -> micro-batches."""
