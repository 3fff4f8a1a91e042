"""Dataset discovery, image and mask decoding, and preprocessing."""
