"""Finds what is broken in a dataset or a batch set."""
