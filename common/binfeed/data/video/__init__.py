"""How videos are listed, checked and turned into tensors, as an mmaction2 config says."""
