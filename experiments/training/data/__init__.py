"""What a model trains on: synthetic tasks, text, or token ids."""
