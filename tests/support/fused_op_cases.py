"""Random operands and attributes for every fused op, generated from the schemas.

A new op needs no entry here. Its attributes are sampled from their domains and its tables are random, until the case
satisfies the constraints of the CUDA kernels. Add an entry where those values would not exercise its arithmetic.
"""

import math
import random
from dataclasses import asdict, replace

import torch

from camoquant.ir.ops.fused_op import FusedOp
from camoquant.ir.ops.token_groups import TokenGroupQuantizer
from camoquant.ir.schemas.attributes import Choice, Float, FloatList, Integer, IntegerList
from camoquant.ir.schemas.constants import ScaleScope
from camoquant.ir.schemas.fusion_patterns import PATTERNS_BY_SEQUENCE
from camoquant.ir.schemas.op_schema import CheckLevel, OpKind, TypeRule
from camoquant.ir.schemas.operators.float_ops import DEPTHWISE
from camoquant.ir.schemas.operators.low_bit_matmul import PER_OUTPUT_OPERAND_NAMES
from camoquant.ir.schemas.operators.output_quantizers import add_output_prefix
from camoquant.ir.schemas.shapes import LEADING_AXES
from camoquant.ir.schemas.validation import find_violation
from support.cases import (
    create_conv_attributes,
    generate_balanced_quantizer,
    generate_edge_case_activations,
    generate_matmul_operands,
    generate_quantization_table,
)
from support.pointwise_cases import sample_pointwise_values
from support.row_map_cases import generate_row_map, sample_row_map_values

FUSED_OP_NAMES = [FusedOp(ops).name for ops in PATTERNS_BY_SEQUENCE]
MAX_ATTEMPT_COUNT = 100
CHANNEL_ALIGNMENTS = (1, 8, 32)
TOKEN_GROUP_VARIANTS = [
    {},
    {},
    {"zero_rank": 7, "tau": 1.0, "floor": 0.75},
    {"scope": ScaleScope.FIXED.value, "fixed_scale": 0.03},
    {"group": 8, "bits": 2, "max_multiplier": 127},
    *[{"scope": ScaleScope.IMAGE.value}] * 2,
]


def _generate_offset_quantization_table(shape):
    """Return a table in which 0 is no rounding tie. After a ReLU, most bands of many tiles are 0 up to rounding."""
    table = generate_quantization_table(shape[1], [2, 3, 4, 5])
    table[0] += 1e-3
    return table


TABLE_GENERATORS = {
    "norm": lambda shape: torch.stack([1 + torch.randn(shape[1]) / 2, torch.randn(shape[1]) / 4]),
    "taps": lambda shape: torch.randn(shape) / 3,
    "levels": _generate_offset_quantization_table,
    "balance": lambda shape: torch.stack([torch.randn(shape[1]) / 4, 0.5 + torch.rand(shape[1])]),
    "score_mask": lambda shape: (torch.rand(shape) < 0.3) * -100.0,
    "rotary_table": lambda shape: 2 * torch.rand(shape) - 1,
    "sharpness": lambda shape: 8 * torch.rand(shape),
    "token_mask": torch.rand,
}
"""The values of a float operand, by its name. The default is the standard normal distribution."""
TABLE_GENERATORS |= add_output_prefix({name: TABLE_GENERATORS[name] for name in ("balance", "norm", "levels")})


def get_supported_dtypes(op_type):
    """Return the activation data types that the fused op `op_type` accepts."""
    is_float16_only = FusedOp.from_op_type(op_type).input_type_rule == TypeRule.FLOAT16
    return [torch.float16] if is_float16_only else [torch.float16, torch.float32]


def generate_fused_op_case(
    op_type,
    dtype=torch.float16,
    seed=0,
    *,
    feature_map_shape=None,
    channel_count=None,
    output_channel_count=None,
    bit_width=None,
    token_group_options=None,
    tile_size=None,
):
    """Generate random operands and attributes for a fused op. Unspecified parameters are sampled from edge cases.

    Attention ops ignore every parameter except `op_type` and `seed`.

    Args:
        op_type: An element of `FUSED_OP_NAMES`.
        dtype: The data type of the activations.
        seed: Seeds the shapes and attributes. Tensor values come from torch's global generator.
        feature_map_shape: (batch_size, height, width) of the input.
        channel_count: Channels per pixel, after any gate and before patch extraction. Per segment of a row map.
        output_channel_count: Output channels of the GEMM or convolution, after any gate.
        bit_width: Bits per weight.
        token_group_options: Keyword arguments for `TokenGroupQuantizer`.
        tile_size: The height and width of a DCT tile.

    Returns:
        The `FusedOp`, its operands in order, and its attributes by name.
    """
    fused_op = FusedOp.from_op_type(op_type)
    if fused_op.has_kind(OpKind.ATTENTION):
        return fused_op, *_generate_attention_case(fused_op, random.Random(f"{op_type}{seed}"))
    output_channel_counts = [40, 96, 160] if fused_op.has_kind(OpKind.OUTPUT_QUANTIZER) else [5, 40, 72, 170]
    if fused_op.has_kind(OpKind.MATMUL) and fused_op.has_any_op(DEPTHWISE):
        output_channel_counts = [40, 64, 96]
    for attempt_index in range(MAX_ATTEMPT_COUNT):
        # Use the minimum valid alignment, so that kernels without an alignment constraint get odd channel counts.
        for alignment in CHANNEL_ALIGNMENTS:
            generator = random.Random(f"{op_type}{seed}{attempt_index or ''}")
            sampled_channel_count = -(-generator.choice([19, 64, 96, 100, 128, 320, 321]) // alignment) * alignment
            parameter_values = _sample_values(
                fused_op,
                generator,
                feature_map_shape,
                channel_count or sampled_channel_count,
                output_channel_count or generator.choice(output_channel_counts),
                bit_width or generator.choice([2, 3, 4, 8]),
                token_group_options,
                tile_size,
            )
            attributes = {name: parameter_values[name] for name in fused_op.attribute_names}
            shapes = _infer_operand_shapes(fused_op, attributes, parameter_values)
            if not (violation := find_violation(fused_op, attributes, shapes, CheckLevel.CUDA)):
                return fused_op, _generate_operands(fused_op, shapes, parameter_values, dtype), attributes
    raise ValueError(f"No valid case in {MAX_ATTEMPT_COUNT} attempts. The last violation: {violation}")


def _sample_values(
    fused_op,
    generator,
    feature_map_shape,
    channel_count,
    output_channel_count,
    bit_width,
    token_group_options,
    tile_size,
):
    """Return the attributes of `fused_op` and the dimensions of its shape patterns, by name."""
    attribute_names = fused_op.attribute_names
    patch_size = generator.choice([[2, 2], [4, 2], [1, 4]]) if "patch" in attribute_names else [1, 1]
    if "segments" in attribute_names:
        patch_size = [1, generator.choice([1, 1, 2, 3, 4])]
    if not tile_size:
        tile_size = generator.choice([[3, 5], [12, 9], [12, 12], [7, 2]]) if "tile" in attribute_names else patch_size
    batch_size, height, width = feature_map_shape or (
        2,
        *(extent * generator.choice([1, 2] if extent > 4 else [3, 5]) for extent in tile_size),
    )
    branch_count, has_matmul = 2 if "GeluGate" in fused_op.name else 1, fused_op.has_kind(OpKind.MATMUL)
    input_channel_count = channel_count * (1 if has_matmul else branch_count)
    quantized_channel_count = channel_count * patch_size[0] * patch_size[1]
    parameter_values = {
        # support.packed_cases converts a case to packed codes.
        attribute.name: 0 if attribute.name.endswith("packing") else _sample_attribute(attribute.domain, generator)
        for attribute in fused_op.attributes
    }
    if token_group_options is None:
        token_group_options = generator.choice(TOKEN_GROUP_VARIANTS)
    quantizer = TokenGroupQuantizer(
        **{"channels": quantized_channel_count, "bits": 4, "group": 32, "max_multiplier": 18} | token_group_options
    )
    if "TokenGroupQuantize" in fused_op.name:
        parameter_values |= asdict(quantizer)
    if "BalancedQuantize" in fused_op.name:
        scope = ScaleScope.IMAGE if quantizer.scope == ScaleScope.IMAGE else ScaleScope.TOKEN
        parameter_values |= asdict(generate_balanced_quantizer(quantized_channel_count, scope, generator))
    if fused_op.has_kind(OpKind.OUTPUT_QUANTIZER):
        scope = generator.choice([ScaleScope.TOKEN, ScaleScope.IMAGE])
        output_quantizer = (
            generate_balanced_quantizer(output_channel_count, scope, generator)
            if "BalancedQuantize" in fused_op.name
            else replace(quantizer, channels=output_channel_count, scope=scope.value)
        )
        parameter_values |= add_output_prefix(asdict(output_quantizer))
    parameter_values |= sample_pointwise_values(fused_op, generator, (batch_size, height, width), channel_count)
    return (
        parameter_values
        | {
            **create_conv_attributes((3, 3), pads=(1, 1, 1, 1)),
            "channels": quantized_channel_count,
            "spacing": 1 if bit_width == 8 else generator.choice([1, 2]),
            "epsilon": 1e-5,
            "patch": patch_size,
            "tile": tile_size,
            "maps": output_channel_count * branch_count if has_matmul else input_channel_count,
            "size": [generator.randint(1, 3), 29],
            LEADING_AXES: (batch_size, height, width),
            "batch_size": batch_size,
            "height": height,
            "width": width,
            "output_height": height,
            "output_width": width,
            "channel_count": input_channel_count,
            "tile_row_count": height // tile_size[0],
            "tile_column_count": width // tile_size[1],
            "band_count": tile_size[0] * tile_size[1] - generator.randint(1, 3),
            "row_count": height * width,
            "n": output_channel_count * branch_count,
            "weight_bits": bit_width,
        }
        | sample_row_map_values(fused_op, generator, (batch_size, height, width), patch_size[1], channel_count)
    )


def _sample_attribute(domain, generator):
    """Return a value of small magnitude from `domain`."""
    match domain:
        case Choice(values):
            return generator.choice(values)
        case Integer(minimum, maximum):
            return generator.randint(minimum, min(maximum, minimum + 8))
        case IntegerList(length, minimum, maximum):
            return [generator.randint(minimum, min(maximum, minimum + 2)) for _ in range(length)]
        case FloatList(length):
            return [generator.uniform(-1, 1) for _ in range(length)]
        case Float(minimum, maximum, exclusive_minimum):
            lower_bound = minimum or exclusive_minimum or 0
            upper_bound = lower_bound + 1 if maximum is None else maximum
            return lower_bound + (upper_bound - lower_bound) * generator.choice([0.375, 0.875, 1.0])


def _infer_operand_shapes(fused_op, attributes, values):
    """Return the shape of each operand. A dimension that no earlier op's output defines comes from `values`."""
    shapes = {}
    for index, op in enumerate(fused_op.ops):
        op_values = values | list(fused_op.propagate_shapes(shapes, attributes))[index].values
        for operand in op.operands:
            if operand in fused_op.operands:
                shapes.setdefault(operand.name, operand.shape_pattern.evaluate_shape(op_values))
    return shapes


def _generate_operands(fused_op, shapes, parameter_values, dtype, **tensors):
    """Return the operands of `fused_op` in order. `tensors` holds those that exist already."""
    if fused_op.has_kind(OpKind.MATMUL):
        matmul_operands, _ = generate_matmul_operands(
            shapes[fused_op.operand_names[0]][:-1],
            parameter_values["channels"],
            parameter_values["n"],
            parameter_values["weight_bits"],
            torch.Size(parameter_values["kernel_shape"]).numel() if "kernel_shape" in fused_op.attribute_names else 1,
            dtype,
        )
        tensors |= zip(FusedOp.from_op_type("LowBitGemm").operand_names, matmul_operands, strict=True)
    if fused_op.has_kind(OpKind.OUTPUT_MATMUL):
        n = parameter_values["n"]
        (_, _, *constants), _ = generate_matmul_operands((1,), n, n, parameter_values["weight_bits"], 1, dtype)
        tensors |= add_output_prefix(dict(zip(PER_OUTPUT_OPERAND_NAMES, constants, strict=True)))
    if "row_destinations" in shapes:
        tensors["row_destinations"] = torch.randperm(*shapes["row_destinations"]).int()
    for name in sorted(shapes.keys() & {"bands", "output_bands"}):
        tensors[name] = (
            torch.randperm(torch.Size(parameter_values["tile"]).numel())[: parameter_values["band_count"]]
            .sort()[0]
            .int()
        )
    if "row_map" in shapes:
        tensors["row_map"] = generate_row_map(parameter_values)
    if "x" in shapes and "x" not in tensors:
        tensors["x"] = generate_edge_case_activations(*shapes["x"]).to(dtype)
    for operand in fused_op.operands:
        if operand.name not in tensors:
            tensor = TABLE_GENERATORS.get(operand.name, torch.randn)(shapes[operand.name])
            tensors[operand.name] = tensor if operand.type_rule == TypeRule.FLOAT32 else tensor.to(dtype)
    return [tensors[name] for name in fused_op.operand_names]


def _generate_attention_case(fused_op, generator):
    """Return the operands and attributes of the attention op `fused_op`, with shapes sampled from `generator`.

    The keys and values share one tensor. Queries correlate with keys where the score is a cosine similarity.
    """
    is_token_attention = "scale" in fused_op.attribute_names
    head_count = generator.choice([1, 3])
    head_size = generator.choice([32, 64]) if is_token_attention else 16
    query_count = generator.choice([1, 49, 150] if is_token_attention else [7, 301, 1100])
    key_count = generator.choice([5, 49, 144, 161]) if is_token_attention else query_count
    query_count = key_count if "rotary_table" in fused_op.operand_names else query_count
    channel_count = head_count * head_size
    key_value = torch.randn(1, 1, 2 * channel_count + 8) + torch.randn(2, key_count, 2 * channel_count + 8)
    query = 2 * torch.randn(2, query_count, channel_count)
    query += 0 if is_token_attention else key_value[..., 8 : 8 + channel_count]
    tensors = {"x": query.half(), "key": key_value.half(), "value": key_value.half()}
    values = {attribute.name: _sample_attribute(attribute.domain, generator) for attribute in fused_op.attributes} | {
        "heads": head_count,
        "head_size": head_size,
        "starts": [0, 8, 8 + channel_count],
        "scale": head_size**-0.5,
        "sequence_count": 2,
        "query_count": query_count,
        "key_count": key_count,
        "window_count": 2,
        "addend_head_count": 1,
        "addend_query_count": query_count,
        "key_row_count": math.gcd(key_count, 7 * 12),
        "key_column_count": key_count // math.gcd(key_count, 7 * 12),
        "pair_distance": head_size // 2,
    }
    attributes = {name: values[name] for name in fused_op.attribute_names}
    shapes = _infer_operand_shapes(fused_op, attributes, values)
    return _generate_operands(fused_op, shapes, values, torch.float16, **tensors), attributes
