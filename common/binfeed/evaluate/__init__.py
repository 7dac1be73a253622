"""Accuracy, timing and the run folder that records them."""
