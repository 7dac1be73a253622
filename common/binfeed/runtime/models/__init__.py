"""The kinds of model, their checkpoints, and their export and conversion."""
