"""Turns a result into one offline page and its figures."""
