"""The processes of a model that is sharded over several ranks."""
