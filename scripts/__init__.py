"""One click script per task. Each is also a subcommand of `binfeed`."""
