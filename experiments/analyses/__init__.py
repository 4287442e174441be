"""One function for each command. Each returns tables."""
