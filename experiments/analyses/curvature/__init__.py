"""The curvature of each layer's attention output and residual stream."""
