"""The schemas of DctBandQuantize and LowBitBandGemm."""

from camoquant.ir.schemas.attributes import Attribute, IntegerList
from camoquant.ir.schemas.building_blocks import (
    CHANNELS,
    SMOOTHING_TABLE,
    STATIC_QUANTIZER_ATTRIBUTES,
    declare_activation,
    declare_float_output,
    declare_quant_table,
    declare_quantized_rows,
)
from camoquant.ir.schemas.constants import MAX_DCT_SIZE
from camoquant.ir.schemas.op_schema import Constraint, Operand, OpKind, OpSchema, TypeRule
from camoquant.ir.schemas.operators.low_bit_matmul import WEIGHT_BITS_CONSTRAINT, declare_weight_operands

_TILE = Attribute("tile", IntegerList(2, 1, MAX_DCT_SIZE), "tile", "The height and width of a DCT tile.")
_BAND_INDICES = Operand(
    "bands",
    TypeRule.INT32,
    "band_count",
    "The row-major index of each retained band in its tile.",
    is_constant=True,
    identifier="band_indices",
)
_BAND_COUNT_CONSTRAINT = Constraint(
    "band_count <= tile[0] * tile[1]", "tile={tile} must have at least the {band_count} elements that bands lists"
)

DCT_BAND_QUANTIZER = OpSchema(
    name="DctBandQuantize",
    torch_name="camoquant::dct_band_quantize",
    kind=OpKind.BAND_QUANTIZER,
    description="Centers and scales each channel, applies a 2-D DCT to each tile of the feature map, and quantizes "
    "each retained frequency band with its own static bit width and step size. The method `axisq` uses it.",
    operands=(
        declare_activation("batch_size, height, width, channels", "The feature map."),
        SMOOTHING_TABLE,
        _BAND_INDICES,
        declare_quant_table("band_count", "retained band"),
    ),
    outputs=declare_quantized_rows("batch_size, ceil_div(height, tile[0]), ceil_div(width, tile[1]), band_count"),
    attributes=(CHANNELS, _TILE),
    implied_attributes=STATIC_QUANTIZER_ATTRIBUTES,
    constraints=(
        Constraint(
            "height % tile[0] == 0 and width % tile[1] == 0",
            "tile={tile} must divide the {height} x {width} feature map",
        ),
        _BAND_COUNT_CONSTRAINT,
    ),
    native_settings={"quantizer.scheme": "QuantScheme::kStatic"},
)

BAND_GEMM = OpSchema(
    name="LowBitBandGemm",
    torch_name="camoquant::low_bit_band_gemm",
    kind=OpKind.MATMUL,
    description="Multiplies the output of `DctBandQuantize` by the weights as `LowBitGemm` does, applies the inverse "
    "DCT, and adds the bias.",
    operands=(
        *declare_quantized_rows("batch_size, tile_row_count, tile_column_count, band_count"),
        *declare_weight_operands(),
        _BAND_INDICES,
    ),
    outputs=declare_float_output("batch_size, tile_row_count * tile[0], tile_column_count * tile[1], n"),
    attributes=(CHANNELS, _TILE),
    constraints=(_BAND_COUNT_CONSTRAINT, WEIGHT_BITS_CONSTRAINT),
)
