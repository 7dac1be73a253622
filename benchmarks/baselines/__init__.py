"""What people would write without binfeed. Each file is a program of its own."""
