"""Llama on flat tokens: plain modules that know nothing of FSDP, files or the Config."""
