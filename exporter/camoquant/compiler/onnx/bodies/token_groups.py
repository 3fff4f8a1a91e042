"""The function body of TokenGroupQuantize, with the float32 operations of ir/ops/token_groups.py in the same order."""

from onnxscript import BOOL, FLOAT, INT8, INT64
from onnxscript import opset20 as op

from camoquant.compiler.onnx.bodies.opset import define_function_body, pad_channel_count
from camoquant.ir.ops.group_scales import MIN_SCALE
from camoquant.ir.ops.token_groups import DEGENERATE_RADIUS_FRACTION
from camoquant.ir.schemas.constants import CODE_ALIGNMENT, ScaleScope

IMAGE_SCOPE, FIXED_SCOPE = ScaleScope.IMAGE.value, ScaleScope.FIXED.value
MAX_FLOAT32 = 3.4e38
FULL_SLICE_ENDS = [2**31 - 1, 2**31 - 1]


@define_function_body
def select_tokens_if_enabled(values: FLOAT, is_enabled: BOOL) -> FLOAT:
    """Return `values` if `is_enabled`, and otherwise only the first token, which makes a disabled branch cheap.

    An If node would remain in the TensorRT engine.
    """
    return op.Slice(values, [0, 0], op.Where(is_enabled, FULL_SLICE_ENDS, [1, 1]), [0, 1])


@define_function_body
def select_kth_magnitude(values: FLOAT, is_valid: BOOL, valid_count: INT64, group_size: INT64, rank: INT64) -> FLOAT:
    """Return the `rank`-th smallest magnitude of each group.

    Args:
        values: Shape [images, tokens, groups, group_size].
        is_valid: False on padding, of shape [groups, group_size].
        valid_count: The channel count of each group without padding.
        group_size: The channel count of a full group.
        rank: The 1-based rank, which is scaled to the length of a partial group.
    """
    scaled_rank = (rank * valid_count + group_size - 1) / group_size
    is_sorted_first = op.Range(0, group_size, 1) < valid_count + rank - scaled_rank
    padded_magnitudes = op.Where(
        is_valid, op.Abs(values), op.Cast(op.Not(is_sorted_first), to=FLOAT.dtype) * MAX_FLOAT32
    )
    smallest_magnitudes, _ = op.TopK(padded_magnitudes, op.Reshape(op.Max(rank, 1), [1]), axis=3, largest=0)
    return op.ReduceMax(smallest_magnitudes, [3])


@define_function_body
def clamp_radius(radius: FLOAT, bound: FLOAT, fallback_radius: FLOAT) -> FLOAT:
    """Return the minimum of a clip radius and its bound, unless the bound is degenerate.

    Args:
        radius: The clip radius of each group.
        bound: The upper bound, which is degenerate if at most `DEGENERATE_RADIUS_FRACTION` of `radius`.
        fallback_radius: The result where `bound` is degenerate.
    """
    return op.Where(bound > DEGENERATE_RADIUS_FRACTION * radius, op.Min(radius, bound), fallback_radius)


@define_function_body
def split_into_groups(x: FLOAT, channel_count: INT64, group_size: INT64) -> tuple[FLOAT, INT64]:
    """Split the channels into zero-padded groups.

    Args:
        x: Shape [images, ..., channel_count].
        channel_count: The channel count without padding.
        group_size: The channel count of a full group.

    Returns:
        The values, [images, tokens, groups, group_size], and each group's channel count without padding, [groups, 1].
    """
    alignment = op.Max(op.Reshape(group_size, [1]), CODE_ALIGNMENT)
    padded_channel_count = (alignment + channel_count - 1) / alignment * alignment
    tokens = op.Reshape(x, op.Concat([0, -1], op.Reshape(channel_count, [1]), axis=0))
    padded_tokens = op.Pad(tokens, op.Concat([0, 0, 0, 0, 0], padded_channel_count - channel_count, axis=0))
    values = op.Reshape(
        padded_tokens, op.Concat([0, -1], padded_channel_count / group_size, op.Reshape(group_size, [1]), axis=0)
    )
    starts = op.Unsqueeze(op.Range(0, op.Squeeze(padded_channel_count), group_size), [1])
    return values, op.Min(op.Max(channel_count - starts, 0), group_size)


@define_function_body
def compute_shared_scale(radius: FLOAT, max_code: FLOAT, scope: INT64, fixed_scale: FLOAT) -> FLOAT:
    """Return the float scale that the groups of each token share.

    Args:
        radius: The clip radius of each group, of shape [images, tokens, groups, 1].
        max_code: The code that the maximum radius maps to.
        scope: A `ScaleScope` value.
        fixed_scale: The scale to use if `scope` is `ScaleScope.FIXED`.
    """
    token_radius = op.ReduceMax(radius, [2])
    max_radius = op.Where(scope == IMAGE_SCOPE, op.ReduceMax(token_radius, [1]), token_radius)
    return op.Max(op.Where(scope == FIXED_SCOPE, fixed_scale, max_radius / max_code), MIN_SCALE)


@define_function_body
def compute_group_multipliers(radius: FLOAT, scale: FLOAT, quant_max: FLOAT, max_multiplier: FLOAT) -> FLOAT:
    """Return for each group the minimum multiplier at which `quant_max` covers the radius.

    Args:
        radius: The clip radius of each group.
        scale: The result of `compute_shared_scale`.
        quant_max: The maximum code before the multiplier is applied.
        max_multiplier: The upper limit of the multipliers.
    """
    return op.Min(op.Max(op.Ceil(radius / (scale * quant_max)), 1.0), max_multiplier)


@define_function_body
def build_quantizer_outputs(grouped_codes: FLOAT, scale: FLOAT, x: FLOAT, channel_count: INT64) -> tuple[INT8, FLOAT]:
    """Return the padded int8 codes and the row scales, both with the leading axes of `x`.

    Args:
        grouped_codes: Shape [images, tokens, groups, group size].
        scale: The scale of each token.
        x: The quantizer's input, of which only the shape is read.
        channel_count: The channel count without padding.
    """
    leading_shape = op.Shape(x, end=-1)
    grouped_channel_count = op.Shape(grouped_codes, start=2, end=3) * op.Shape(grouped_codes, start=3)
    merged_codes = op.Reshape(grouped_codes, op.Concat(leading_shape, grouped_channel_count, axis=0))
    codes = op.Cast(op.Slice(merged_codes, [0], pad_channel_count(channel_count), [-1]), to=INT8.dtype)
    return codes, op.Reshape(scale, op.Concat(leading_shape, [1], axis=0))


@define_function_body
def TokenGroupQuantize(
    x: FLOAT,
    channels: int,
    bits: int,
    group: int,
    max_multiplier: int,
    scope: int,
    fixed_scale: float,
    radius_rank: int,
    zero_rank: int,
    tau: float,
    floor: float,
) -> tuple[INT8, FLOAT, FLOAT]:
    """Compute `ir.ops.token_groups.token_group_quantize` without packing, and also return the multipliers."""
    quant_max = op.Round(op.Pow(2.0, op.Cast(bits - 1, to=FLOAT.dtype))) - 1.0
    float_max_multiplier = op.Cast(max_multiplier, to=FLOAT.dtype)
    values, valid_count = split_into_groups(op.Cast(x, to=FLOAT.dtype), channels, group)
    is_valid = op.Range(0, group, 1) < valid_count

    radius = op.ReduceMax(op.Abs(values), [3])
    use_percentile = radius_rank > 0
    percentile = select_kth_magnitude(
        select_tokens_if_enabled(values, use_percentile), is_valid, valid_count, group, radius_rank
    )
    radius = op.Where(use_percentile, clamp_radius(radius, percentile, radius), radius)

    use_dcrp = zero_rank > 0
    dcrp_values = select_tokens_if_enabled(values, use_dcrp)
    divisor = op.Cast(op.Max(valid_count, 1), to=FLOAT.dtype)
    centered_values = (dcrp_values - op.ReduceSum(dcrp_values, [3]) / divisor) * op.Cast(is_valid, to=FLOAT.dtype)
    step_size_bound = quant_max * (tau * op.Sqrt(op.ReduceSum(centered_values * centered_values, [3]) / divisor))
    zero_bin_bound = quant_max * 2.0 * select_kth_magnitude(dcrp_values, is_valid, valid_count, group, zero_rank)
    fallback_radius = op.Where(floor > 0.0, radius, 0.0)
    projected_radius = op.Min(
        clamp_radius(radius, step_size_bound, fallback_radius), clamp_radius(radius, zero_bin_bound, fallback_radius)
    )
    radius = op.Where(use_dcrp, op.Max(projected_radius, floor * radius), radius)

    scale = compute_shared_scale(radius, quant_max * float_max_multiplier, scope, fixed_scale)
    multiplier = compute_group_multipliers(radius, scale, quant_max, float_max_multiplier)
    levels = op.Clip(op.Round(values * op.Reciprocal(multiplier * scale)), -quant_max, quant_max)
    codes, row_scale = build_quantizer_outputs(levels * multiplier, scale, x, channels)
    return codes, row_scale, multiplier
