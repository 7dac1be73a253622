"""Models, their export, and the runtimes that run them."""
