"""The method `axisq` (AxisQ): mixed-precision activations, with bits allocated per channel or per DCT band."""
