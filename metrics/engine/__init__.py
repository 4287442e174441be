"""What every measure runs on: packed texts, calls of one shape, the layer loop and interventions."""
