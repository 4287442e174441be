"""The part of a layer that works on each token alone: dense, or a mixture of experts."""
