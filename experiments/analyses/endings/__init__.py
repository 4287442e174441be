"""Whether a model picks the right ending of a text."""
