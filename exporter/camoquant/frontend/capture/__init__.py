"""Capture through torch.export, and verification of the captured graph."""
