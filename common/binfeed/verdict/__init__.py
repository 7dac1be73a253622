"""From outputs and targets to figures and a verdict, and the folders that store them."""
