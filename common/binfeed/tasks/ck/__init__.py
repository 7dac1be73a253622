"""Collective Knowledge (CK): its layout of images, and its benchmark."""
