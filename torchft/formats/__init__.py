"""This package reads and writes other programs' files: Hugging Face, Meta, PEFT, GGUF and Ollama."""
