"""The method `tdq`: COD-TDQ token-group quantization."""
