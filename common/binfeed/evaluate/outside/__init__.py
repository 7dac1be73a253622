"""Reads the output files that other tools wrote for a batch set."""
