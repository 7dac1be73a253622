"""One video in, one tensor out, as an mmaction2 config says."""
