"""What every part shares: errors, progress, atomic files, locks, checked JSON and extras."""
