"""Inference backends for float models and artifacts, all implementing Polygraphy's runner interface."""
