"""Whether a model prefers the acceptable sentence of each minimal pair."""
