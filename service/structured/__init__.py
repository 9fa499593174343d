"""Structured output: from schemas, regexes and tools to token masks."""
