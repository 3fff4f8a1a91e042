"""Serialization of the stored artifacts: calibrated directories, ONNX files and engines."""
