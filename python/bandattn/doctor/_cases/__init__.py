"""The calls that a kernel is given, and what they should compute."""
