"""Finds the recipe that made some tensors, from the pictures that they were made of."""
