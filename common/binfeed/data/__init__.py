"""From a dataset to its samples' tensors and targets."""
