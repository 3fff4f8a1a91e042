"""Random attributes and operand shapes for the ops that store parametric functions."""

from camoquant.ir.parametric_function import IDENTITY_FUNCTION
from camoquant.ir.schemas.operators.activation import ACTIVATION, Gate
from camoquant.ir.schemas.operators.pointwise import FUNCTION_COUNT, MAX_OPERAND_COUNT, POINTWISE_SCHEMAS


def create_product_attributes(channel_count, first_function=IDENTITY_FUNCTION, operand_count=2):
    """Return the program that multiplies `operand_count` operands of `channel_count`, after `first_function` of x."""
    functions = [first_function, *[IDENTITY_FUNCTION] * (FUNCTION_COUNT - 1)]
    return {
        "output_channels": channel_count,
        "operand_count": operand_count,
        "channel_offsets": [0] * MAX_OPERAND_COUNT,
        "is_product": [1] * (MAX_OPERAND_COUNT - 1),
        "is_balanced": 0,
        "gates": [function.gate for function in functions],
        "coefficients": [coefficient for function in functions for coefficient in function.coefficients],
    }


def sample_coefficients(generator):
    """Return the coefficients of a function in which every term matters, and whose results stay small."""
    argument = [generator.uniform(-1, 1), generator.uniform(0.3, 1.5), generator.uniform(0.01, 0.05)]
    clamp_range = [generator.uniform(-1, -0.3), generator.uniform(0.3, 1)]
    return [*argument, *clamp_range, *(generator.choice([-1, 1]) * generator.uniform(0.2, 0.5) for _ in range(4))]


def sample_pointwise_values(fused_op, generator, feature_map_shape, channel_count):
    """Return the attributes and dimensions of the parametric ops in a fused op by name.

    Args:
        fused_op: The op, which may have none.
        generator: The `random.Random` to sample from.
        feature_map_shape: (batch_size, height, width) of a program's result.
        channel_count: The channel count of a program's result.
    """
    if fused_op.has_any_op(ACTIVATION):
        return {"coefficients": sample_coefficients(generator)}
    if not fused_op.has_any_op(*POINTWISE_SCHEMAS):
        return {}
    max_operand_count = len(fused_op.ops[0].operands)
    operand_count = max_operand_count - generator.choice([0, 0, 1])
    values = {
        "output_channels": channel_count,
        "operand_count": operand_count,
        "channel_offsets": [],
        "is_balanced": int(operand_count == MAX_OPERAND_COUNT and generator.random() < 0.5),
        "gates": [generator.choice(list(Gate)).value for _ in range(FUNCTION_COUNT)],
        "coefficients": [value for _ in range(FUNCTION_COUNT) for value in sample_coefficients(generator)],
    }
    for index in range(MAX_OPERAND_COUNT):
        # Each is an offset and a pitch: a whole tensor, an aligned slice, a misaligned slice and a broadcast channel.
        layouts = [(0, channel_count), (8, -(-channel_count // 8) * 8 + 8), (3, channel_count + 5), (0, 1)]
        offset, values[f"channel_count_{index}"] = generator.choice(layouts if index else layouts[:-1])
        values["channel_offsets"].append(offset)
        for name, extent in zip(("batch_size", "height", "width"), feature_map_shape, strict=True):
            values[f"{name}_{index}"] = generator.choice([1, extent, extent])
    return values
