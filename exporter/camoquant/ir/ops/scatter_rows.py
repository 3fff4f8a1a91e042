"""The definition of ScatterRows."""

from torch import Tensor

from camoquant.ir.ops.definition import OpDefinition, get_input_bound, register_definition
from camoquant.ir.schemas.operators.scatter_rows import SCATTER_ROWS


def scatter_rows(x: Tensor, row_destinations: Tensor) -> Tensor:
    """Move row i of each image of `x`, [batch, height, width, channels], to the row `row_destinations[i]`."""
    return x.flatten(1, 2)[:, row_destinations.argsort()].reshape(x.shape)


register_definition(
    SCATTER_ROWS,
    OpDefinition(
        scatter_rows,
        get_input_bound,
        propagate_magnitudes=lambda magnitude, _x, row_destinations: scatter_rows(magnitude, row_destinations),
    ),
)
