"""`study gating`: what a gate on attention does to the curvature of representations."""
