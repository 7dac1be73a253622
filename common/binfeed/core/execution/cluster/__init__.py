"""Runs units of work as Ray tasks, on machines that share a file system."""
