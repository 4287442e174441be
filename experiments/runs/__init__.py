"""What surrounds a measure in every command: the model under study, the run's folder, and resuming."""
