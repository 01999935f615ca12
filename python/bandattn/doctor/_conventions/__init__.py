"""Calling a kernel in its own library's terms."""
