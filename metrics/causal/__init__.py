"""What changes when a part of the model is removed or replaced."""
