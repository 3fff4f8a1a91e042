"""Tests that each spelling of token attention is fused, against the unfused nodes on identical inputs."""

import math
import operator
from collections import Counter
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from camoquant.compiler.factored_layouts import FactoredLayout
from camoquant.compiler.pipeline import compile_graph, find_fused_nodes
from camoquant.compiler.preparation import list_remaining_float32_nodes
from camoquant.ir.analysis.ranges import record_range, select_float32_nodes
from camoquant.ir.example_inputs import create_random_inputs
from camoquant.ir.ops.fused_op import FusedOp
from support.graph_builder import GraphBuilder
from support.graph_comparison import assert_graphs_are_equivalent

aten = torch.ops.aten
TOKEN_COUNT, HEAD_COUNT = 12, 2
SCORE_SHAPE = (HEAD_COUNT, TOKEN_COUNT, TOKEN_COUNT)
LOWEST_FLOAT32 = torch.finfo(torch.float32).min
CAUSAL_MASK = torch.ones(TOKEN_COUNT, TOKEN_COUNT, dtype=torch.bool).tril()


class AttentionBuilder(GraphBuilder):
    """Builds attention on an input that holds the queries, keys and values of `window_count` sequences."""

    def __init__(self, head_size=32, window_count=1):
        super().__init__(window_count * TOKEN_COUNT, 3 * HEAD_COUNT * head_size)
        self.head_size = head_size
        self.batch_size = self.add_call(aten.sym_size.int, self.input_node, 0)
        self.qkv = self.add_reshape(self.input_node, -1, TOKEN_COUNT, 3, HEAD_COUNT, head_size)
        heads = self.add_permute(self.qkv, 2, 0, 3, 1, 4)
        self.operands = [self.add_call(aten.select.int, heads, 0, index) for index in range(3)]

    def add_slice(self, source, axis, start, end=None, step=1):
        return self.add_call(aten.slice.Tensor, source, axis, start, end, step)

    def add_sdpa(self, *arguments, operands=None, **options):
        target = aten.scaled_dot_product_attention.default
        return self.add_call(target, *(operands or self.operands), *arguments, **options)

    def add_eager_attention(self, transform=lambda scores: scores, operands=None, softmax_axis=-1):
        query, key, value = operands or self.operands
        scores = self.add_call(aten.matmul.default, query, self.add_permute(key, 0, 1, 3, 2))
        scores = transform(self.add_call(aten.mul.Tensor, scores, 0.2))
        return self.add_call(aten.matmul.default, self.add_call(aten.softmax.int, scores, softmax_axis), value)

    def add_biased_attention(self, addend):
        return self.add_eager_attention(lambda scores: self.add_call(aten.add.Tensor, scores, addend))

    def add_filled_attention(self, is_masked, fill_value):
        fill_value = torch.tensor(fill_value)
        return self.add_eager_attention(lambda scores: self.add_call(aten.where.self, is_masked, fill_value, scores))

    def add_features(self, *shape):
        """Return float values that depend on the input, as [batch, *shape]."""
        values = self.add_slice(self.add_reshape(self.input_node, self.batch_size, -1), 1, 0, math.prod(shape))
        return self.add_reshape(values, -1, *shape)

    def add_dynamic_mask(self, *shape):
        values = self.add_call(aten.mul.Tensor, self.add_features(*shape), 1000.0)
        return self.add_call(aten.gt.Scalar, self.add_call(aten.sin.default, values), 0.5)

    def expand_to_batch(self, constant):
        return self.add_call(aten.expand.default, constant[None], [self.batch_size, *constant.shape])

    def transform_query_and_key(self, transform):
        return [*map(transform, self.operands[:2]), self.operands[2]]

    def add_rotation(self, source, angles, *, is_interleaved=False):
        """Append the usual x · cos + rotate(x) · sin. `angles` broadcasts to `source`."""
        if is_interleaved:
            first, second = (
                self.add_call(aten.unsqueeze.default, self.add_slice(source, 3, start, None, 2), 4) for start in (0, 1)
            )
        else:
            half_size = self.head_size // 2
            first, second = self.add_slice(source, 3, 0, half_size), self.add_slice(source, 3, half_size)
        rotated = self.add_call(aten.cat.default, [self.add_call(aten.neg.default, second), first], -1)
        if is_interleaved:
            rotated = self.add_reshape(rotated, -1, HEAD_COUNT, *angles.shape[-2:])
        terms = (self.add_call(aten.mul.Tensor, *pair) for pair in ((source, angles.cos()), (rotated, angles.sin())))
        return self.add_call(aten.add.Tensor, *terms)


class Case(NamedTuple):
    add_nodes: object
    """Takes an `AttentionBuilder`, and returns the output with the elements of [sequences, heads, tokens, channels]."""
    op_type: str | None
    """The expected attention op, or None if the nodes must stay unfused."""
    permute_count: int = 0
    head_size: int = 32
    window_count: int = 1


def add_folded_heads(builder, mask=None):
    """The heads are folded into the batch axis, and the softmax is between casts."""
    query, key, value = (builder.add_reshape(source, -1, TOKEN_COUNT, 32) for source in builder.operands)
    key = builder.add_permute(builder.add_call(aten.div.Tensor, key, torch.tensor(2.0)), 0, 2, 1)
    scores = builder.add_call(aten.bmm.default, builder.add_call(aten.mul.Scalar, query, 0.3), key)
    scores = scores if mask is None else builder.add_call(aten.add.Tensor, mask, scores)
    scores = builder.add_call(aten._to_copy.default, scores, dtype=torch.float32)
    probabilities = builder.add_call(aten.softmax.int, scores, 2)
    probabilities = builder.add_call(aten._to_copy.default, probabilities, dtype=torch.float32)
    return builder.add_call(aten.bmm.default, probabilities, value)


def add_folded_key_padding(builder):
    mask = builder.add_call(aten.expand.default, builder.add_features(1, 1, TOKEN_COUNT), [-1, HEAD_COUNT, -1, -1])
    return add_folded_heads(builder, builder.add_reshape(mask, -1, 1, TOKEN_COUNT))


def add_sequence_minor_attention(builder):
    tokens = builder.add_call(aten.tanh.default, builder.add_permute(builder.qkv, 1, 0, 2, 3, 4))
    heads = (builder.add_call(aten.select.int, tokens, 2, index) for index in range(3))
    return builder.add_sdpa(operands=[builder.add_permute(source, 1, 2, 0, 3) for source in heads])


def add_window_attention(builder, is_separable=True):
    """The mask of three windows and the bias are summed before SDPA."""
    mask = torch.stack([torch.zeros(TOKEN_COUNT, TOKEN_COUNT), ~CAUSAL_MASK * -100.0, ~CAUSAL_MASK.T * -1e9])
    table = mask[:, None] + torch.randn(SCORE_SHAPE if is_separable else (3, *SCORE_SHAPE))
    return builder.add_sdpa(builder.add_reshape(builder.expand_to_batch(table), -1, *SCORE_SHAPE))


def add_window_major_masks(builder):
    """Sequence i has mask i // batch size. At batch size 3, the six sequences of each image then have equal masks."""
    masks = torch.stack([CAUSAL_MASK, CAUSAL_MASK.T] * 3)[:, None]
    masks = builder.add_call(aten.expand.default, masks, [-1, builder.batch_size, -1, -1])
    return builder.add_sdpa(builder.add_reshape(masks, -1, 1, TOKEN_COUNT, TOKEN_COUNT))


def add_chunked_heads(builder):
    """The queries are `qkv.chunk(3, -1)[0][:, None]`, whose first index is a slice of the batch axis."""
    chunks = builder.add_call(aten.split_with_sizes.default, builder.input_node, [64] * 3, -1)
    sources = [builder.add_slice(builder.add_call(operator.getitem, chunks, i), 0, 0, 2**63 - 1) for i in range(3)]
    output = builder.add_sdpa(operands=[builder.add_call(aten.unsqueeze.default, source, 1) for source in sources])
    return builder.add_permute(builder.add_reshape(output, -1, TOKEN_COUNT, HEAD_COUNT, 32), 0, 2, 1, 3)


def add_layer_norms(builder):
    def add_norm(source):
        return builder.add_call(aten.layer_norm.default, source, [32], torch.rand(32), torch.randn(32))

    return builder.add_eager_attention(operands=builder.transform_query_and_key(add_norm))


def add_cosine_attention(builder):
    def add_normalization(source):
        norm = builder.add_call(aten.linalg_vector_norm.default, source, 2, [-1], True)
        norm = builder.add_call(aten.clamp.default, norm, 1e-12)
        norm = builder.add_call(aten.expand.default, norm, [builder.batch_size, HEAD_COUNT, TOKEN_COUNT, 32])
        return builder.add_call(aten.div.Tensor, source, norm)

    def transform_scores(scores):
        scores = builder.add_call(aten.mul.Tensor, scores, torch.tensor([30.0, 70.0])[:, None, None])
        return builder.add_call(aten.add.Tensor, scores, torch.randn(SCORE_SHAPE))

    return builder.add_eager_attention(transform_scores, builder.transform_query_and_key(add_normalization))


def add_shared_key_head(builder):
    key, value = (
        builder.add_call(aten.expand.default, builder.add_slice(source, 1, 0, 1), [-1, HEAD_COUNT, -1, -1])
        for source in builder.operands[1:]
    )
    return builder.add_sdpa(operands=[builder.operands[0], key, value])


def add_grid_terms(builder):
    return [builder.add_features(HEAD_COUNT, TOKEN_COUNT, *shape) for shape in ((3, 1), (1, 4))]


def add_summed_grid_bias(builder):
    bias = builder.add_call(aten.add.Tensor, *add_grid_terms(builder))
    return builder.add_sdpa(builder.add_reshape(bias, -1, *SCORE_SHAPE))


def add_separate_grid_bias(builder):
    def transform_scores(scores):
        scores = builder.add_reshape(scores, -1, HEAD_COUNT, TOKEN_COUNT, 3, 4)
        for term in add_grid_terms(builder):
            scores = builder.add_call(aten.add.Tensor, scores, term)
        return builder.add_reshape(scores, -1, *SCORE_SHAPE)

    return builder.add_eager_attention(transform_scores)


def add_bias_and_key_padding(builder):
    def transform_scores(scores):
        scores = builder.add_call(aten.add.Tensor, scores, builder.add_features(*SCORE_SHAPE))
        scores = builder.add_call(
            aten.add.Tensor, builder.add_call(aten.mul.Tensor, scores, 3), torch.randn(SCORE_SHAPE)
        )
        return builder.add_call(
            aten.where.self, builder.add_dynamic_mask(1, 1, TOKEN_COUNT), torch.tensor(-1e9), scores
        )

    return builder.add_eager_attention(transform_scores)


def add_causal_and_padding_fills(builder):
    """The first query can have only masked keys, and then averages the values of all keys."""

    def transform_scores(scores):
        for is_masked in (~CAUSAL_MASK, builder.add_dynamic_mask(1, 1, TOKEN_COUNT)):
            scores = builder.add_call(aten.where.self, is_masked, torch.tensor(-1e9), scores)
        return scores

    return builder.add_eager_attention(transform_scores)


def add_additive_key_padding(builder):
    choices = torch.tensor(LOWEST_FLOAT32), torch.tensor(0.0)
    return builder.add_sdpa(builder.add_call(aten.where.self, builder.add_dynamic_mask(1, 1, TOKEN_COUNT), *choices))


def add_rotary_attention(builder, *, prefix_count=0, angle_shape=(), key_offset=0.0, is_eager=False, **options):
    angles = 3 * torch.randn(*angle_shape, TOKEN_COUNT - prefix_count, builder.head_size)

    def rotate_tokens(source, angles):
        if not prefix_count:
            return builder.add_rotation(source, angles, **options)
        rotated = builder.add_rotation(builder.add_slice(source, 2, prefix_count), angles, **options)
        return builder.add_call(aten.cat.default, [builder.add_slice(source, 2, 0, prefix_count), rotated], 2)

    query, key, value = builder.operands
    query = builder.add_call(aten.mul.Tensor, rotate_tokens(query, angles), 0.7)
    operands = [query, rotate_tokens(key, angles + key_offset), value]
    return builder.add_eager_attention(operands=operands) if is_eager else builder.add_sdpa(operands=operands)


def add_token_major_rotary_attention(builder):
    angles = 3 * torch.randn(TOKEN_COUNT, 1, 32)
    heads = [builder.add_call(aten.select.int, builder.qkv, 2, index) for index in range(3)]
    heads[:2] = [builder.add_rotation(source, angles) for source in heads[:2]]
    return builder.add_sdpa(operands=[builder.add_permute(source, 0, 2, 1, 3) for source in heads])


def add_large_queries(builder):
    query, key, value = builder.operands
    query = builder.add_call(aten.mul.Tensor, query, 1e5)
    return builder.add_sdpa(operands=[query, key, value], scale=1e-6)


def add_reused_probabilities(builder):
    output = builder.add_eager_attention()
    return builder.add_call(aten.mul.Tensor, output, builder.add_slice(output.args[0], 3, 0, 1))


PLAIN, BIASED, MASKED = "TokenAttention", "BiasedTokenAttention", "MaskedTokenAttention"
GRID, ROTARY = "GridBiasTokenAttention", "RotaryTokenAttention"
CASES = {
    "a head size of 16": Case(AttentionBuilder.add_sdpa, PLAIN, head_size=16),
    "a head size of 72": Case(AttentionBuilder.add_eager_attention, PLAIN, head_size=72),
    "a head size of 128": Case(AttentionBuilder.add_sdpa, PLAIN, head_size=128),
    "an all-true mask": Case(lambda b: b.add_sdpa(b.expand_to_batch(torch.ones(1, 1, 1, dtype=torch.bool))), PLAIN),
    "an all-zero mask": Case(lambda b: b.add_biased_attention(b.expand_to_batch(torch.zeros(SCORE_SHAPE))), PLAIN),
    "heads in the batch axis": Case(add_folded_heads, PLAIN),
    "one head from chunk and an added axis": Case(add_chunked_heads, PLAIN),
    "tokens on the first axis": Case(add_sequence_minor_attention, PLAIN, permute_count=2),
    "layer norms of the query and key": Case(add_layer_norms, PLAIN),
    "one head of keys and values": Case(add_shared_key_head, PLAIN, permute_count=3),
    "is_causal": Case(lambda b: b.add_sdpa(is_causal=True), BIASED),
    "a constant boolean mask": Case(lambda b: b.add_sdpa(CAUSAL_MASK), BIASED),
    "a constant mask of -1e9": Case(lambda b: b.add_biased_attention(~CAUSAL_MASK * -1e9), BIASED),
    "a constant fill of -inf": Case(lambda b: b.add_filled_attention(~CAUSAL_MASK, -math.inf), BIASED),
    "a constant fill of -1e9": Case(lambda b: b.add_filled_attention(~CAUSAL_MASK, -1e9), BIASED),
    "a bias summed with window masks": Case(add_window_attention, BIASED, window_count=3),
    "cosine attention with a scale per head": Case(add_cosine_attention, BIASED),
    "boolean key padding": Case(lambda b: b.add_sdpa(b.add_dynamic_mask(1, 1, TOKEN_COUNT)), MASKED),
    "additive key padding": Case(add_additive_key_padding, MASKED),
    "key padding with heads in the batch axis": Case(add_folded_key_padding, MASKED),
    "a bias and key padding": Case(add_bias_and_key_padding, MASKED),
    "entire queries masked": Case(lambda b: b.add_sdpa(b.add_dynamic_mask(1, TOKEN_COUNT, 1)), MASKED),
    "entire queries filled": Case(
        lambda b: b.add_filled_attention(b.add_dynamic_mask(1, TOKEN_COUNT, 1), -1e4), MASKED
    ),
    "a grid bias before SDPA": Case(add_summed_grid_bias, GRID),
    "a grid bias on the scores": Case(add_separate_grid_bias, GRID),
    "half-split rotary positions": Case(lambda b: add_rotary_attention(b, is_eager=True), ROTARY),
    "interleaved rotary positions": Case(lambda b: add_rotary_attention(b, is_interleaved=True), ROTARY, head_size=24),
    "rotary positions after a prefix": Case(lambda b: add_rotary_attention(b, prefix_count=5), ROTARY, window_count=2),
    "rotary positions before the transpose": Case(add_token_major_rotary_attention, ROTARY),
    "rotary positions per head": Case(lambda b: add_rotary_attention(b, angle_shape=[HEAD_COUNT]), PLAIN, 3),
    "other rotary positions for keys": Case(lambda b: add_rotary_attention(b, key_offset=0.01), PLAIN, 3),
    "rotary halves of 12 channels": Case(add_rotary_attention, PLAIN, permute_count=3, head_size=24),
    "a head size of 12": Case(AttentionBuilder.add_sdpa, None, head_size=12),
    "a head size of 136": Case(AttentionBuilder.add_sdpa, None, head_size=136),
    "a softmax over queries": Case(lambda b: b.add_eager_attention(softmax_axis=2), None),
    "a fill of -5": Case(lambda b: b.add_filled_attention(~CAUSAL_MASK, -5.0), None),
    "a constant fill of an entire query": Case(lambda b: b.add_filled_attention(CAUSAL_MASK, -1e9), None),
    "two finite fills": Case(add_causal_and_padding_fills, None),
    "a bias per window and head": Case(lambda b: add_window_attention(b, False), None, window_count=3),
    "periodic masks in window-major order": Case(add_window_major_masks, None, window_count=6),
    "queries beyond the FP16 range": Case(add_large_queries, None),
    "probabilities with another user": Case(add_reused_probabilities, None),
}


@pytest.mark.parametrize("case_name", CASES)
def test_attention_spelling_compiles_to_the_expected_op_and_preserves_the_output(case_name):
    case = CASES[case_name]
    builder = AttentionBuilder(case.head_size, case.window_count)
    heads = builder.add_reshape(case.add_nodes(builder), -1, HEAD_COUNT, TOKEN_COUNT, case.head_size)
    tokens = builder.add_reshape(builder.add_permute(heads, 0, 2, 1, 3), -1, TOKEN_COUNT, HEAD_COUNT * case.head_size)
    graph = builder.finish_graph(tokens)
    graph.eliminate_dead_code()
    graph.run(*create_random_inputs(graph.signature, 2), executor=record_range)

    compiled_graph = compile_graph(graph, "fp16")
    op_types = [node.target.name for node in compiled_graph.nodes if isinstance(node.target, FusedOp)]
    assert op_types == ([case.op_type] if case.op_type else [])
    if case.op_type:
        assert Counter(node.target for node in compiled_graph.nodes)[aten.permute.default] <= case.permute_count
    assert_graphs_are_equivalent(graph, compiled_graph, batch_sizes=(1, 4))


def test_heads_from_chunks_are_read_directly_from_the_projection():
    builder = AttentionBuilder()
    compiled_graph = compile_graph(builder.finish_graph(add_chunked_heads(builder)), "fp16")
    attention, _ = find_fused_nodes(compiled_graph)[0]
    assert attention.all_input_nodes == compiled_graph.input_nodes and attention.kwargs["starts"] == [0, 64, 128]


@pytest.mark.parametrize("use_fusion", [False, True])
def test_fused_score_operators_are_not_listed_as_float32_nodes(use_fusion):
    builder = AttentionBuilder()
    large_values = builder.add_call(aten.mul.Tensor, builder.add_filled_attention(~CAUSAL_MASK, -1e9), 1e5)
    graph = builder.finish_graph(large_values)
    graph.run(*create_random_inputs(graph.signature, 2), executor=record_range)
    indices = list_remaining_float32_nodes(graph, compile_graph(graph, "fp16", use_fusion=use_fusion))
    assert len(select_float32_nodes(graph)) == 3
    assert indices == ([graph.nodes.index(large_values)] if use_fusion else select_float32_nodes(graph))


def list_offsets(layout):
    offsets = torch.tensor(layout.offset)
    for extent, stride in (factor for axis in layout.axes for factor in axis):
        offsets = offsets[..., None] + stride * torch.arange(extent)
    return offsets.flatten().tolist()


@settings(max_examples=50)
@given(shape=st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=3, max_size=4), data=st.data())
def test_factored_layout_matches_a_tensor_of_indices(shape, data):
    layout, indices = FactoredLayout.from_shape(shape), torch.arange(math.prod(shape)).view(shape)
    for _ in range(3):
        permutation = data.draw(st.permutations(range(indices.ndim)))
        layout, indices = layout.permute_axes(permutation), indices.permute(permutation)
        selection = range(len(indices))[data.draw(st.integers(0, len(indices) - 1)) :: data.draw(st.integers(1, 2))]
        if sliced_layout := layout.try_slice(0, selection):
            layout, indices = sliced_layout, indices[list(selection)]
        extents = data.draw(st.permutations(indices.shape))
        new_shape = [math.prod(extents[:2]), *extents[2:]]
        if reshaped_layout := layout.try_reshape(new_shape):
            layout, indices = reshaped_layout, indices.reshape(new_shape)
        assert list_offsets(layout) == indices.flatten().tolist()
