"""Saves any MODEL in another format."""
