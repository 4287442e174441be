"""Scores, intervals and verdicts, from arrays that a model has already given."""
