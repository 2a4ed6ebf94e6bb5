"""Studies: which problems to tune."""
