"""Comparing timings."""
