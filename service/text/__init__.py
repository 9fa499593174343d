"""Text to tokens and back: chat templates, the tokenizer, and parsing of output."""
