"""What the scripts share: the `binfeed` command, error handling, options and summaries."""
