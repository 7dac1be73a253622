"""Recipes as data, and the catalogue of named ones."""
