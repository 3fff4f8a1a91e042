"""Block reconstruction: trains each quantized block to reproduce the output of the float block."""
