"""GGUF files: their container and block formats, and the model and tokenizer that they hold."""
