"""What an intact model computes: its predictions, attention, experts and geometry."""
