"""Two runs, sample by sample, to a verdict."""
