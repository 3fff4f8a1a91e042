"""The baseline method `rtn`: round-to-nearest with static per-tensor activation scales."""
