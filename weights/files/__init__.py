"""Where a model's files are, and how each format is read and written."""
