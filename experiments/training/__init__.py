"""Training: configs, data, the compiled step, checkpoints and the loop."""
