"""The batch set on disk: plan, write, resume, read, check."""
