"""How much attention goes to the first token."""
