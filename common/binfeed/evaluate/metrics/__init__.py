"""What a model's outputs mean and are judged by, a module for each task."""
