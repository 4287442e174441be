"""Controlled studies: one runner, and each study as a definition on top."""
