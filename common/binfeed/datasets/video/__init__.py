"""The test sets of mmaction2 configs."""
