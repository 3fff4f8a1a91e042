"""Fusion of a calibrated graph, and its export to ONNX."""
