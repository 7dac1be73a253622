"""Lists and labels samples. Decodes nothing."""
