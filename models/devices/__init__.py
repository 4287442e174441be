"""Where weights and batches lie, and what each kind of device does differently."""
