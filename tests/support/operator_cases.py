"""Test expressions on a float tensor `x` of shape [batch, 4, 9, 10], grouped by operator category."""

import math

import torch
from torch.nn import functional as nnf

aten = torch.ops.aten
generator = torch.Generator().manual_seed(0)
WEIGHT_MATRIX = torch.randn(10, 6, generator=generator)
FILTER_WEIGHTS = torch.randn(4, 9, 6, 2, generator=generator)
CONSTANT_INDEX = torch.randint(9, (1, 4, 5, 10), generator=generator)
ROW_MASK = (torch.rand(9, 9, generator=generator) > 0.4).index_fill(0, torch.tensor([2, 7]), False)


def convert_to_index(x, axis_length):
    """Map the values of `x` to integer indices in [0, `axis_length`)."""
    return (x.abs() * 7).long() % axis_length


def convert_to_integer(x):
    """Scale `x` and truncate the result to int64."""
    return (x * 50).long()


def assign_at_index(x, index, value):
    """Return a copy of `x` with an indexed assignment applied.

    Args:
        x: The tensor to copy.
        index: Any index that `Tensor.__setitem__` accepts.
        value: The scalar or tensor to assign.
    """
    result = x.clone()
    result[index] = value
    return result


def compute_attention(x, mask=None, **options):
    """Compute scaled dot-product attention with keys and values derived from the queries.

    Args:
        x: The queries.
        mask: A boolean or additive attention mask.
        **options: Keyword arguments for `scaled_dot_product_attention`.
    """
    return nnf.scaled_dot_product_attention(x, x.flip(-1), x + 1, mask, **options)


def apply_unpooling(x, pool, unpool, *window_arguments):
    """Max-pool `x.relu()`, add 1, and unpool the result to the shape of `x`.

    Args:
        x: The input, as [batch, channels, *spatial].
        pool: A `max_pool` function.
        unpool: The `max_unpool` function of the same rank.
        *window_arguments: The kernel size, stride and padding of both functions.
    """
    values, indices = pool(x.relu(), *window_arguments, return_indices=True)
    return unpool(values + 1, indices, *window_arguments, output_size=x.shape[2:])


def apply_scatter_reduce(x, reduction, index, include_self):
    """Scatter `x + 1` into `x` along axis 2.

    Args:
        x: The destination tensor.
        reduction: A reduction name of `Tensor.scatter_reduce`.
        index: The destination indices, broadcast over the batch axis.
        include_self: Whether the reduction includes the values of `x`.
    """
    return x.scatter_reduce(2, index.expand(len(x), -1, -1, -1), x + 1, reduction, include_self=include_self)


def split_complex_parts(spectrum):
    """Return the real and imaginary parts of `spectrum` along a new last axis."""
    return torch.view_as_real(spectrum.resolve_conj())


POINTWISE_CASES = {
    "inverse_trigonometry": lambda x: x.tanh().mul(0.9).asin() + x.tanh().mul(0.9).acos() * 2 + x.atan(),
    "hyperbolic": lambda x: x.sinh() + x.cosh() * 2 + x.asinh() + (x.abs() + 2).acosh() + x.sin().mul(0.9).atanh(),
    "tan": lambda x: x.tanh().tan(),
    "logarithms": lambda x: (x.abs() + 1).log2() + (x.abs() + 2).log10() + x.exp2() + x.erfc(),
    "atan2": lambda x: torch.atan2(x, x.flip(1)) + torch.atan2(x.relu(), x.flip(2).relu()),
    "trunc": lambda x: (3 * x).trunc() + x.frac(),
    "remainders": lambda x: x % 0.7 + x.fmod(-0.7) * 2 + x % (x.flip(1).abs() + 1) + x.fmod(x.flip(1).abs() + 1),
    "integer_remainders": lambda x: convert_to_integer(x) % -7 + convert_to_integer(x).fmod(7) * 9,
    "rounded_division": lambda x: aten.div.Scalar_mode(x, 0.3, rounding_mode="trunc") + convert_to_integer(x) // 7,
    "non_finite": lambda x: x.log().nan_to_num(1, 2, 3) + (1 / x.relu()).isinf() + x.sqrt().isnan(),
    "logical": lambda x: ((x > 0) ^ (x.flip(1) > 0)) | torch.logical_xor(x.relu(), x > 1) & True,
    "bitwise": lambda x: (
        (convert_to_integer(x) & 13)
        + (convert_to_integer(x) | -9)
        + (~convert_to_integer(x) ^ convert_to_integer(x.flip(1)))
    ),
}

REDUCTION_CASES = {
    "argmax": lambda x: x.argmax(1) + x.argmin(1) * 5 + x.argmax() + x.argmin(keepdim=True)[0],
    "any": lambda x: (x > 1).any(1).int() + (x > -1).all(1) + (x > 3).any() + (x > 2).any((1, 2), keepdim=True)[0],
    "prod": lambda x: x.prod(1) + x[..., :2, :1].prod() + x.cumprod(1)[:, 2],
    "extrema": lambda x: x.max() - x.min() + x.median() + x.median(1).values + x.kthvalue(2, 1).indices,
    "moments": lambda x: x.std() + x.mean() + sum(torch.var_mean(x, 1)) + x.logsumexp(1) + x.norm(),
    "topk": lambda x: x.topk(3, 1).values + x.topk(3, 1, largest=False).indices,
    "sort": lambda x: x.sort(2).values + x.argsort(1, descending=True) + x.relu().argsort(dim=3, stable=True),
    "cdist": lambda x: torch.cdist(x, x.flip(1), 1) + torch.cdist(x, x.flip(1), math.inf),
    "pdist": lambda x: nnf.pdist(x[0, 0]),
    "native_softmax": lambda x: aten._softmax(x, 1, False) + aten._log_softmax(x, 2, False),
    "native_layer_norm": lambda x: sum(aten.native_layer_norm(x, [10], WEIGHT_MATRIX[:, 0], None, 1e-5)),
    "native_group_norm": lambda x: aten.native_group_norm(x, None, None, 1, 4, 90, 2, 1e-5)[0],
    "batch_statistics": lambda x: nnf.batch_norm(x, None, None, training=True),
}

INDEXING_CASES = {
    "variable_index": lambda x: x[:, convert_to_index(x[0, 0, 0], 4) - 2],
    "separated_indices": lambda x: x[:, convert_to_index(x[0, 0, :, :1], 4), :, torch.tensor([1, -1])],
    "batch_index": lambda x: x[torch.arange(len(x))[:, None], x.mean((2, 3)).topk(2).indices],
    "constant_mask": lambda x: x[:, :, ROW_MASK[0]],
    "embedding": lambda x: nnf.embedding(convert_to_index(x, 10), WEIGHT_MATRIX),
    "embedding_bag": lambda x: nnf.embedding_bag(convert_to_index(x[0, 0], 10), WEIGHT_MATRIX, padding_idx=3),
    "diagonal": lambda x: x.diagonal(1, 2, 3) + x.diagonal_scatter(x[..., 0], 0, 2, 3)[..., 1],
    "as_strided": lambda x: (x + 1).transpose(2, 3).as_strided((3, 4, 5), (20, 1, 7), 3),
    "resize": lambda x: x.clone().resize_(5, 7),
    "unfold": lambda x: x.unfold(2, 3, 2).unfold(3, 4, 3),
    "fold": lambda x: nnf.fold(nnf.unfold(x, (3, 2), 2, 1, (1, 2)), (9, 10), (3, 2), 2, 1, (1, 2)),
    "nine_axes": lambda x: x.reshape(-1, 2, 2, 3, 3, 1, 2, 5, 1).permute(0, 7, 2, 4, 3, 8, 1, 6, 5).flatten(1),
    "pads": lambda x: (
        nnf.pad(x[None], (1, 2, 2, 1, 0, 3), "reflect") + nnf.pad(x[None], (2, 1, 3, 0, 1, 2), "replicate")
    ),
    "pad_1d": lambda x: nnf.pad(x[0], (1, 2), "reflect") + nnf.pad(x[0], (2, 1), "replicate"),
}

SCATTER_CASES = {
    "variable_scatter": lambda x: x.scatter(1, x.topk(2, 1).indices, x * 2).scatter(2, x.argmax(2, True), 5.0),
    "constant_scatter": lambda x: x.scatter(3, torch.tensor([[[[4, 1]]]]), x * 2),
    "one_hot": lambda x: nnf.one_hot(x.argmax(1), 4),
    "partial_scatter_add": lambda x: x.scatter_add(2, convert_to_index(x[:, :3, :, :7], 9), x),
    **{
        f"scatter_{reduction}": lambda x, reduction=reduction: (
            apply_scatter_reduce(x, reduction, convert_to_index(x, 9), False)
            + apply_scatter_reduce(x, reduction, CONSTANT_INDEX, True)
        )
        for reduction in ("sum", "prod", "mean", "amax", "amin")
    },
    "index_add": lambda x: x.index_add(1, torch.tensor([3, 0, 3]), x[:, :3]),
    "index_put": lambda x: assign_at_index(
        x, (slice(None), torch.tensor([2, 0]), slice(None), torch.tensor([1, -1])), x[0, 0, :, 0]
    ),
    "variable_index_put": lambda x: assign_at_index(x, (slice(None), x[0, :, 0, 0].topk(2).indices), 3.0),
    "masked_assignment": lambda x: (
        assign_at_index(x, x > 0.5, 2.0) + assign_at_index(x, x[..., 0] > 0, WEIGHT_MATRIX[:, 0])
    ),
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x.flip(1)),
    "slice_assignment": lambda x: (
        assign_at_index(torch.empty_like(x), ..., 1.0) + assign_at_index(x, (0, slice(1, 3)), x[0, :2] * 2)
    ),
}

RESAMPLING_CASES = {
    "ceil_pool": lambda x: nnf.avg_pool2d(x, 2, 2, 1, True) + nnf.max_pool2d(x, 2, 2, 1, ceil_mode=True),
    "divisor": lambda x: nnf.avg_pool2d(x, 3, 2, 1, divisor_override=5),
    "dilated_pool": lambda x: nnf.max_pool2d(x, 3, 2, 1, 2),
    "pool_1d": lambda x: nnf.avg_pool1d(x[0], 3, 2) + nnf.max_pool1d(x[0], 3, 2) + nnf.adaptive_avg_pool1d(x[0], 4),
    "pool_3d": lambda x: nnf.avg_pool3d(x[None], 3, 2, 1) + nnf.max_pool3d(x[None], 3, 2, 1),
    "adaptive_3d": lambda x: nnf.adaptive_avg_pool3d(x[None], (3, 4, 3)) + nnf.adaptive_max_pool3d(x[None], (3, 4, 3)),
    "adaptive_indices": lambda x: sum(nnf.adaptive_max_pool2d(x.relu(), (4, 3), return_indices=True)),
    "unpool": lambda x: apply_unpooling(x, nnf.max_pool2d, nnf.max_unpool2d, 3, 2, 1),
    "unpool_1d": lambda x: apply_unpooling(x[0], nnf.max_pool1d, nnf.max_unpool1d, 2),
    "unpool_3d": lambda x: apply_unpooling(x[None], nnf.max_pool3d, nnf.max_unpool3d, 2),
    "odd_nearest": lambda x: nnf.interpolate(x.flatten(2)[:, :, :26, None], (64, 2)),
    "nearest_exact": lambda x: nnf.interpolate(x, (13, 7), mode="nearest-exact"),
    "antialias": lambda x: nnf.interpolate(x, (4, 13), mode="bilinear", antialias=True),
    "cubic_antialias": lambda x: nnf.interpolate(x, scale_factor=(0.6, 0.45), mode="bicubic", antialias=True),
    "lanczos": lambda x: nnf.interpolate(x, (5, 14), mode="lanczos", antialias=True),
    "trilinear": lambda x: nnf.interpolate(x[None], (3, 5, 12), mode="trilinear"),
}

FOURIER_CASES = {
    "global_filter": lambda x: torch.fft.irfft2(
        torch.fft.rfft2(x, norm="ortho") * torch.view_as_complex(FILTER_WEIGHTS)
    ),
    "odd_length": lambda x: torch.fft.irfft(torch.fft.rfft(x, dim=2).conj(), 9, 2),
    "padded": lambda x: split_complex_parts(
        torch.fft.ifftn(torch.fft.fftshift(torch.fft.fft2(x, (12, 7))), dim=(1, 3))
    ),
    "polar": lambda x: split_complex_parts(torch.polar((z := torch.complex(x, x.flip(1))).abs().sqrt(), z.angle() * 2)),
    "arithmetic": lambda x: split_complex_parts(((z := torch.complex(x, x.flip(1))) + 1j) / (z + 9) - (x * 1j).exp()),
    "complex_matmul": lambda x: (
        torch.einsum("bchw,chv->bcvw", torch.fft.fft(x), torch.view_as_complex(FILTER_WEIGHTS)).imag
    ),
}

ATTENTION_CASES = {
    "constant_masked_rows": lambda x: compute_attention(x, ROW_MASK),
    "infinite_masked_rows": lambda x: compute_attention(x, ROW_MASK.float().log()),
    "variable_masked_rows": lambda x: (
        compute_attention(x, x[..., :9] > 1) + compute_attention(x, (x[0, 0, :, :9] > 1).float().log())
    ),
    "three_axes": lambda x: compute_attention(x[0], ROW_MASK),
    "five_axes": lambda x: compute_attention(x.unflatten(1, (2, 2)), is_causal=True),
    "learned_queries": lambda x: nnf.scaled_dot_product_attention(
        WEIGHT_MATRIX.T.expand(4, 1, 6, 10), x[0, :, None], x[0, :, None]
    ),
    "dynamic_convolution": lambda x: nnf.conv2d(
        x, x[0, :, :6, :2].reshape(4, 2, 3, 2), x[0, :, 0, 0], (2, 1), 1, (1, 2), 2
    ),
    "dynamic_linear": lambda x: nnf.linear(x, x[0, 0], x[0, 1, :, 0]) + (x @ x[0, 0, 0])[..., None],
    "dynamic_norms": lambda x: nnf.layer_norm(x, [10], x[0, 0, 0]) + nnf.group_norm(x, 2, None, x[0, :, 0, 0]),
}

FIRST_AXIS_CASES = {
    "permute": lambda x: x[0].permute(1, 0, 2).softmax(0) + x[0].cumsum(0).transpose(0, 1),
    "split": lambda x: torch.cat([*x[0].split([1, 3])[::-1], WEIGHT_MATRIX.T[None, :1].expand(1, 9, 10)]),
    "broadcast": lambda x: x[0] * x[0, 0] + x[0, :1] * FILTER_WEIGHTS[..., :1, 0] + x[0, 0, 0, 0],
    "repeat": lambda x: x[0].repeat(2, 2, 1, 1) + x[0, :1].expand(8, -1, -1).roll(3),
    "matmuls": lambda x: x[0, 0] @ x[0, 1].T + FILTER_WEIGHTS[..., 0] @ x[0, :, :6, :9],
    "all_axes": lambda x: nnf.pad(nnf.layer_norm(x[0, 0], [9, 10]), (1, 1, 2, 0)).flip(0),
    "pixel_shuffle": lambda x: nnf.pixel_shuffle(x[0], 2),
    "constant_grid": lambda x: nnf.grid_sample(x, FILTER_WEIGHTS[:1], align_corners=False),
    "prelu": lambda x: nnf.prelu(x, WEIGHT_MATRIX[:4, 0]),
}

CASE_GROUPS = {
    "pointwise": POINTWISE_CASES,
    "reductions": REDUCTION_CASES,
    "indexing": INDEXING_CASES,
    "scatter": SCATTER_CASES,
    "resampling": RESAMPLING_CASES,
    "fourier": FOURIER_CASES,
    "attention": ATTENTION_CASES,
    "first_axis": FIRST_AXIS_CASES,
}
