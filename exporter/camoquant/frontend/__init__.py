"""Loading of a PyTorch model, and its capture as a graph."""
