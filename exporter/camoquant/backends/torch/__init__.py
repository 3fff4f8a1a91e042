"""PyTorch backends: the float model, the simulation, and a calibrated model on camoquant's kernels."""
