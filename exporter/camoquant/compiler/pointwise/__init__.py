"""The matching of a region of pointwise nodes to a pointwise program."""
