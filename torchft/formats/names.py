"""The parameter names that get special treatment."""

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
