"""Infrastructure that has no knowledge of quantization: errors, files, processes and threads."""
