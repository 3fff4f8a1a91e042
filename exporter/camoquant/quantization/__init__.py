"""Post-training quantization: quantizer selection, calibration and weight rounding."""
