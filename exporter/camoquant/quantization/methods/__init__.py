"""The post-training quantization methods, one per package. `registry` lists them."""
