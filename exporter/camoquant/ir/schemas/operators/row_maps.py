"""The schemas of the ops that move rows, or equal segments of rows, within each image according to a table."""

from camoquant.ir.schemas.attributes import Attribute, Integer, IntegerList
from camoquant.ir.schemas.building_blocks import CHANNEL_COUNT_RANGE, declare_activation, declare_float_output
from camoquant.ir.schemas.constants import MAX_CHANNEL_COUNT, MAX_ROW_MAP_SOURCE_COUNT, ROW_MAP_SOURCE_STRIDE
from camoquant.ir.schemas.op_schema import CheckLevel, Constraint, Operand, OpKind, OpSchema, TypeRule

SOURCE_OPERAND_NAMES = ("x", *(f"source{index}" for index in range(1, MAX_ROW_MAP_SOURCE_COUNT)))
VECTOR_SEGMENT_CONSTRAINT = Constraint(
    "segment_size % VECTOR_SIZE == 0",
    "segment_size={segment_size} must be a multiple of {VECTOR_SIZE}",
    CheckLevel.CUDA,
)

_SOURCE_SHAPE = "batch_size, x_segment_count, segment_size"
_ROW_MAP = Operand(
    "row_map",
    TypeRule.INT32,
    "period_row_count, segments",
    f"For each segment of the first period: its index in its source, plus {ROW_MAP_SOURCE_STRIDE} times the index of "
    "that source. -1 selects zeros.",
    is_constant=True,
)
_OUTPUTS = declare_float_output("batch_size, grid[0], grid[1], segments * segment_size", type_rule=TypeRule.FLOAT16)
_ATTRIBUTES = (
    Attribute("grid", IntegerList(2, 1, MAX_CHANNEL_COUNT), "row_map.grid", "The height and width of the result."),
    Attribute("segments", CHANNEL_COUNT_RANGE, "row_map.segments_per_row", "The segment count of a result row."),
    Attribute("segment_size", CHANNEL_COUNT_RANGE, "row_map.segment_size", "The channel count of a segment."),
)
_CONSTRAINTS = (
    Constraint(
        "period_row_count > 0 and grid[0] * grid[1] % period_row_count == 0",
        "row_map has {period_row_count} rows, which must divide the row count of grid={grid}",
    ),
    Constraint(
        "segments * segment_size <= MAX_CHANNEL_COUNT",
        "segments={segments} times segment_size={segment_size} must be at most {MAX_CHANNEL_COUNT}",
    ),
    Constraint(
        "period_row_count * segments * segment_size <= MAX_ROW_COUNT",
        "row_map has {period_row_count} rows, which must hold at most {MAX_ROW_COUNT} channels in total",
        CheckLevel.KERNELS,
    ),
    Constraint(
        "batch_size <= MAX_ROW_COUNT // (grid[0] * grid[1] * segments)",
        "{batch_size} images with grid={grid} and segments={segments} must have at most {MAX_ROW_COUNT} segments",
        CheckLevel.KERNELS,
    ),
)

GATHER_ROWS = OpSchema(
    name="GatherRows",
    kind=OpKind.TRANSFORM,
    description="Builds each row of a feature map from segments of the same image of `x`. The table describes the "
    "first rows, a period, and repeats for the others.",
    operands=(declare_activation(_SOURCE_SHAPE, "The segments."), _ROW_MAP),
    outputs=_OUTPUTS,
    attributes=(
        *_ATTRIBUTES,
        Attribute(
            "period_stride",
            Integer(0, ROW_MAP_SOURCE_STRIDE),
            "row_map.period_stride",
            "The increase of a segment index from one period to the next.",
        ),
    ),
    constraints=_CONSTRAINTS,
)

CONCAT_ROWS = OpSchema(
    name="ConcatRows",
    kind=OpKind.TRANSFORM,
    description="Is `GatherRows` with several sources.",
    operands=(
        declare_activation(_SOURCE_SHAPE, "The segments of source 0.", TypeRule.FLOAT16),
        *(
            Operand(
                name,
                TypeRule.FLOAT16,
                f"batch_size, {name}_segment_count, segment_size",
                f"The segments of source {index}.",
            )
            for index, name in enumerate(SOURCE_OPERAND_NAMES[1:], 1)
        ),
        _ROW_MAP,
    ),
    outputs=_OUTPUTS,
    attributes=(
        *_ATTRIBUTES,
        Attribute(
            "source_count",
            Integer(2, MAX_ROW_MAP_SOURCE_COUNT),
            "row_map.source_count",
            "The number of sources that are read. Each later source operand repeats one of them.",
        ),
        Attribute(
            "period_strides",
            IntegerList(MAX_ROW_MAP_SOURCE_COUNT, 0, ROW_MAP_SOURCE_STRIDE),
            "row_map.period_strides",
            "For each source, the increase of a segment index from one period to the next.",
        ),
    ),
    constraints=(*_CONSTRAINTS, VECTOR_SEGMENT_CONSTRAINT),
)
