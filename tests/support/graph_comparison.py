"""A comparison of a rewritten graph with its original that is insensitive to rounding ties.

A low-bit network amplifies one changed code into a different output. So each quantizer input of the rewritten graph is
first compared with the original's, and then replaced by it. The codes can then differ only if the quantizer does.
"""

import torch
from torch.overrides import TorchFunctionMode

from camoquant.ir.example_inputs import create_random_inputs
from camoquant.ir.ops import QUANTIZER_OPS

TOLERANCE = 1e-4
"""The maximum error of any element, relative to the standard deviation of the expected tensor."""


class _QuantizerInputHook(TorchFunctionMode):
    """Passes the input of every quantizer, including those inside fused ops, through `hook`."""

    def __init__(self, hook):
        super().__init__()
        self.hook = hook

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in QUANTIZER_OPS:
            args = (self.hook(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))


def _compute_relative_error(actual, expected):
    return float((actual.flatten() - expected.flatten()).abs().max() / expected.std().clamp(min=1e-30))


def _select_nearest_rows(candidate, tensor):
    """Return the row of `candidate` that is nearest to each row of `tensor`."""
    rows = candidate.flatten(0, -2)
    chunks = tensor.flatten(0, -2).double().split(1024)
    return torch.cat([rows[torch.cdist(chunk, rows.double()).argmin(1)] for chunk in chunks])


def assert_graphs_are_equivalent(original_graph, rewritten_graph, batch_sizes=(1, 2, 5)):
    """Assert that every quantizer input and every output element of both graphs agree within `TOLERANCE`."""
    for batch_size in batch_sizes:
        _compare_on_inputs(original_graph, rewritten_graph, create_random_inputs(original_graph.signature, batch_size))


def _compare_on_inputs(original_graph, rewritten_graph, inputs):
    expected_quantizer_inputs = []

    def record_input(tensor):
        expected_quantizer_inputs.append(tensor)
        return tensor

    def substitute_input(tensor):
        # Fusion reorders, merges and renames quantizers, so they are matched by value.
        candidates = [expected for expected in expected_quantizer_inputs if expected.numel() == tensor.numel()]
        if not any(_compute_relative_error(tensor, candidate) < TOLERANCE for candidate in candidates):
            # A hoisted row map reorders and drops rows. The comparison of the outputs checks their order.
            candidates += [
                _select_nearest_rows(expected, tensor)
                for expected in expected_quantizer_inputs
                if expected.shape[-1] == tensor.shape[-1] and expected.numel() >= tensor.numel()
            ]
        expected = min(candidates, key=lambda candidate: _compute_relative_error(tensor, candidate))
        error = _compute_relative_error(tensor, expected)
        assert error < TOLERANCE, f"A quantizer input of shape {list(tensor.shape)} has the relative error {error:.3g}"
        return expected.reshape(tensor.shape)

    with _QuantizerInputHook(record_input):
        expected = original_graph.run(*inputs)
    with _QuantizerInputHook(substitute_input):
        actual = rewritten_graph.run(*inputs)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    error = _compute_relative_error(actual, expected)
    assert error < TOLERANCE, f"The output has the relative error {error:.3g}"
