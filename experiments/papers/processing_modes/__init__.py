"""The processing-mode study: the same analyses on several models, and the claims that they test."""
