"""Collective Knowledge (CK): its variables, its layout of images, and its result files."""
