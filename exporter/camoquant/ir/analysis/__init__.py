"""Read-only analyses of a graph."""
