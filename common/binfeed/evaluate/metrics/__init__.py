"""What a model's outputs are judged by, a module for each kind of output."""
