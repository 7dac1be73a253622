"""Reads list files as people save them. Knows nothing of images, videos or labels."""
