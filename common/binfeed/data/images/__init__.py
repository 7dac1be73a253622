"""How images are listed, checked and turned into tensors."""
