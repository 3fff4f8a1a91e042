"""Building, checking and running TensorRT engines."""
