"""Describes a model from its config, without loading it."""
