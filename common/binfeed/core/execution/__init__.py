"""Runs independent units of work in threads, in processes, or on Ray."""
