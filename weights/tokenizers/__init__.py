"""Text to tokens, and which token opens a text."""
