"""Labels that are boxes: a module for each format, and their table in formats.py."""
