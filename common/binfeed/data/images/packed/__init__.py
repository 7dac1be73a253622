"""Images that are packed into larger files, and are read there: archives, WebDataset and parquet."""
