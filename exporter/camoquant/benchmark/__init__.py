"""Latency benchmarks of a quantized model against float and INT8 baselines."""
