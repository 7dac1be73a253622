"""What every kind of dataset offers, and the choice of its samples."""
