"""Checking and timing kernels, on a GPU or from a recording."""
