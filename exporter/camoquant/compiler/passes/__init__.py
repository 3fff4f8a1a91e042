"""Pattern-matching passes that fuse a calibrated graph into fewer kernels. No pass changes a rounding rule."""
