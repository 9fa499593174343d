"""The OpenAI dialect: Chat Completions and Completions."""
