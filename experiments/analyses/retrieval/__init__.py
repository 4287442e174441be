"""Retrieval: what a model recalls from far back in its input, and which heads fetch it."""
