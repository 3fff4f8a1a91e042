"""Loading of checkpoints in common layouts, without executing code from the file."""

from camoquant.frontend.checkpoints.selection import CheckpointWeights, select_weights

__all__ = ["CheckpointWeights", "select_weights"]
