"""bench, compare and validate for Python. Only the names in `binfeed.__all__` are public."""
