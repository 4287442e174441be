"""`headwise collect`: sites over a corpus, in files that NumPy can map, and their top examples."""
