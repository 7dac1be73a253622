"""A typed function for each command, which joins the wings. Scripts and Python callers both call these."""
