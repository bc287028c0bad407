"""Other people's files: Hugging Face and Meta weights and PEFT adapters, in and out."""
