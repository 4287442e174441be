"""Word surprisal, plain and corrected for word boundaries."""
