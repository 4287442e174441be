"""The part of a layer that carries information between tokens."""
