"""`headwise circuit`: the edges that carry a behaviour, and whether they alone do the task."""
