"""`headwise generate`: continues a prompt."""
