"""Reanalysis cost in garden-path sentences, and what in the model carries it."""
