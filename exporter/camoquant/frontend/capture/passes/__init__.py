"""Passes that normalize a captured graph."""
