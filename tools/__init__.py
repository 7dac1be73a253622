"""What Make and the Dockerfile run, before or without binfeed itself."""
