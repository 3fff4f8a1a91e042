"""The attributes and shape expressions of the ops that slide a window over a `height` × `width` feature map."""

from camoquant.ir.schemas.attributes import Attribute, IntegerList
from camoquant.ir.schemas.constants import MAX_EXTENT
from camoquant.ir.schemas.op_schema import Constraint

_EXTENTS = IntegerList(2, 1, MAX_EXTENT)
KERNEL_SHAPE = Attribute("kernel_shape", _EXTENTS, "geometry.kernel_shape", "The height and width of the filter.")
STRIDES = Attribute("strides", _EXTENTS, "geometry.strides", "The vertical and horizontal stride.")
PADS = Attribute("pads", IntegerList(4, 0, MAX_EXTENT), "geometry.pads", "The top, left, bottom and right padding.")
DILATIONS = Attribute("dilations", _EXTENTS, "geometry.dilations", "The vertical and horizontal dilation.")
WINDOW_ATTRIBUTES = (KERNEL_SHAPE, STRIDES, PADS, DILATIONS)

# The output size at stride 1.
_VALID_HEIGHT = "height - (dilations[0] * (kernel_shape[0] - 1) - pads[0] - pads[2])"
_VALID_WIDTH = "width - (dilations[1] * (kernel_shape[1] - 1) - pads[1] - pads[3])"

WINDOW_OUTPUT_HEIGHT = f"ceil_div({_VALID_HEIGHT}, strides[0])"
WINDOW_OUTPUT_WIDTH = f"ceil_div({_VALID_WIDTH}, strides[1])"
WINDOW_OUTPUT_SIZE = f"{WINDOW_OUTPUT_HEIGHT}, {WINDOW_OUTPUT_WIDTH}"
WINDOW_FIT_CONSTRAINT = Constraint(
    f"{_VALID_HEIGHT} > 0 and {_VALID_WIDTH} > 0",
    "kernel_shape={kernel_shape} with dilations={dilations} must fit in the {height} x {width} feature map "
    "with pads={pads}",
)
