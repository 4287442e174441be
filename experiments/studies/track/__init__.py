"""`headwise track`: measures over the checkpoints of one training run."""
