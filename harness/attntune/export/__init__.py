"""Building the dispatch table from runs."""
