"""Parity checks, the exportability check and accuracy evaluation."""
