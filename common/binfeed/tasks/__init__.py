"""One module per job: each joins the rooms below it and returns a result to print."""
