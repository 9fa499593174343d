"""The engine batches requests, caches their KV state and runs the model, on token ids only."""
