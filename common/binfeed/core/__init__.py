"""What every part shares: errors and doubts, options, samples, files, workers and the parts of a report."""
