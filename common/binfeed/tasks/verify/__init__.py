"""The earlier names of `tasks.verify_dataset`."""
