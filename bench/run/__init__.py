"""Unchanged Python programs on real models, with and without `bandattn run`."""
