"""Tiny random models of every architecture in transformers, under bandattn and by default."""
