"""Hypothesis strategies shared by the unit tests. They are not in tests/support, which must not import Hypothesis."""

from hypothesis import strategies as st

SEEDS = st.integers(0, 2**32 - 1)
"""Seeds for tensor values. A test passes one to `torch.manual_seed`, because fixtures do not rerun per example."""

WEIGHT_BIT_WIDTHS = st.sampled_from([2, 3, 4, 8])
