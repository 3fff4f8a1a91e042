"""The grid sampling of a deformable convolution, as ATen operators."""

import torch

aten = torch.ops.aten


def add_tap_sampling(
    builder,
    x,
    offsets,
    *,
    input_size,
    output_size,
    kernel_shape=(1, 1),
    strides=(1, 1),
    padding=(0, 0),
    dilations=(1, 1),
    align_corners=False,
    offset_scale=1.0,
    shift=0.0,
    offset_axes=(0, 1),
    modes=(0, 0),
):
    """Append a sampling of `x` at taps that `offsets` displaces. Both are channels-first.

    `offset_scale`, `shift` (in pixels), `offset_axes` and `modes` (of interpolation and padding) have the defaults of a
    deformable convolution. The other parameters are its geometry.
    """
    grid_size = [output_size[axis] * kernel_shape[axis] for axis in range(2)]

    def add_coordinates(axis):
        starts = torch.arange(output_size[axis]) * strides[axis] - padding[axis] + shift
        positions = (starts[:, None] + torch.arange(kernel_shape[axis]) * dilations[axis]).flatten()
        values = builder.add_call(aten.slice.Tensor, offsets, 1, offset_axes[axis], None, 2)
        values = builder.add_permute(builder.add_reshape(values, -1, *kernel_shape, *output_size), 0, 3, 1, 4, 2)
        values = builder.add_call(aten.mul.Tensor, builder.add_reshape(values, -1, *grid_size, 1), offset_scale)
        values = builder.add_call(aten.add.Tensor, positions.view(-1, *[1] * (2 - axis)), values)
        values = values if align_corners else builder.add_call(aten.add.Tensor, values, 0.5)
        values = builder.add_call(aten.div.Tensor, values, (input_size[axis] - align_corners) / 2)
        return builder.add_call(aten.sub.Tensor, values, 1)

    grid = builder.add_call(aten.cat.default, [add_coordinates(1), add_coordinates(0)], 3)
    return builder.add_call(aten.grid_sampler_2d.default, x, grid, *modes, align_corners)
