"""The default method, `auto`: smoothing and rotation, cost-based mixed precision, layer-wise refit, distillation."""
