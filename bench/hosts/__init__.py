"""Other people's builds of ggml's programs, with and without bandattn."""
