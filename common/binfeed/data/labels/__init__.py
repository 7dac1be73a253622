"""The one path from a list, a class map or folder names to labels, for every source."""
