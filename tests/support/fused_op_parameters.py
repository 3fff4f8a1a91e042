"""The fused op names as pytest parameters, for tests that are too slow to run on every name by default."""

from itertools import pairwise

import pytest

from support.fused_op_cases import FUSED_OP_NAMES


def list_fused_op_parameters():
    """Return every name. Those without the mark `slow` cover each adjacent pair of ops, and each first and last op."""
    uncovered_pairs = {name: set(pairwise([None, *name.split("_"), None])) for name in FUSED_OP_NAMES}
    selected_names = set()
    while uncovered_pairs[name := max(FUSED_OP_NAMES, key=lambda candidate: len(uncovered_pairs[candidate]))]:
        selected_names.add(name)
        uncovered_pairs = {other: pairs - uncovered_pairs[name] for other, pairs in uncovered_pairs.items()}
    return [pytest.param(name, marks=() if name in selected_names else pytest.mark.slow) for name in FUSED_OP_NAMES]
