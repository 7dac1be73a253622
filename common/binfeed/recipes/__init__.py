"""One sample in, one tensor out."""
