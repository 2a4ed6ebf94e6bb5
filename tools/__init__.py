"""Writes docs/reference/ from the code. `make docs` runs it."""
