"""Tiny random models of every architecture in transformers, compared with eager attention."""
