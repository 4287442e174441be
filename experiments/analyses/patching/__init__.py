"""`headwise patch`: which units carry the difference between two prompts."""
