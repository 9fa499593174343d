"""Turns step plans into kernel launches."""
