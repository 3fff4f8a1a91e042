"""Tests of AxisQ's planning: reconstruction blocks, quantization points, DCT tilings and fallbacks to channels."""

import pytest
import torch
from torch import nn

from camoquant._utils.errors import SettingError
from camoquant.frontend.zoo.swin import Swin
from support.planning import plan_axisq_model
from support.pyramid import INPUT_SIZE, SingleScaleVit, Transformer, create_pyramid_model
from support.tiny import Lambda


def get_tilings(points):
    """Return (grid size, tile size) by name for each of `points` that is quantized in DCT bands."""
    return {
        point.name: (point.tiling.token_layout.grid_size, point.tiling.tile_size) for point in points if point.tiling
    }


def get_fallback_reasons(points):
    """Return the distinct reasons for which `points` fall back from bands to channels."""
    return {point.band_fallback_reason for point in points} - {None}


def test_pyramid_plan_has_stages_blocks_and_shared_quantizers():
    _, _, blocks, points = plan_axisq_model(create_pyramid_model(), INPUT_SIZE)
    assert [(block.name, block.stage) for block in blocks] == [
        ("stem", 0),
        ("down", 2),
        ("embed", 3),
        ("block.q to mlp.2", 3),
        ("fuse to head", None),
    ]
    assert [layer.name for layer in points[3].layers] == ["block.q", "block.k", "block.v"]
    assert get_tilings(points) == dict.fromkeys(
        ["block.q", "block.out", "block.mlp.0", "block.mlp.2"], ((8, 10), (8, 10))
    )


def test_swin_at_384_uses_12x12_tiles_in_windows_and_feature_maps():
    module = Lambda(
        lambda module, x: module.swin.compute_stage_tokens(x)[-1].output_tokens.mean(-1),
        swin=Swin(384, 4, (1, 1, 2, 1), 12, head_dim=4),
    )
    _, _, blocks, points = plan_axisq_model(module, 384)
    assert [(block.stage, len(block.layers)) for block in blocks] == [
        *((0, 1), (1, 4), (2, 1), (2, 4), (3, 1), (3, 4), (3, 4), (4, 1), (4, 4))
    ]
    point_tilings = get_tilings(points)
    assert {tile_size for _, tile_size in point_tilings.values()} == {(12, 12)}
    assert point_tilings["swin.layers.2.blocks.1.attn.qkv"][0] == (12, 12)  # A shifted window.
    assert point_tilings["swin.layers.2.blocks.1.mlp.fc1"][0] == (24, 24)
    assert len(point_tilings) == 14 and not get_fallback_reasons(points)


@pytest.mark.parametrize(("grid_extent", "tile_extent"), [(14, 7), (26, 13), (32, 8)])
def test_single_scale_vit_gets_bands_in_every_block(grid_extent, tile_extent):
    _, _, blocks, points = plan_axisq_model(SingleScaleVit(), 16 * grid_extent)
    assert [len(block.layers) for block in blocks] == [1, 6, 6, 1]
    assert list(get_tilings(points).values()) == [((grid_extent, grid_extent), (tile_extent, tile_extent))] * 8


def project_sequence_first_tokens(module, x):
    """Apply the projection of `module` to tokens in [sequence, batch, channels] layout."""
    feature_map = module.embed(x)
    return module.projection(feature_map.flatten(2).permute(2, 0, 1)).permute(1, 2, 0).unflatten(2, (4, 4))


def project_column_major_tokens(module, x):
    """Apply the projection of `module` to tokens in column-major order."""
    return module.projection(module.embed(x).permute(0, 3, 2, 1)).permute(0, 3, 2, 1)


def create_two_layer_module(forward):
    """Return a patch embedding and a Linear that `forward` connects."""
    return Lambda(forward, embed=nn.Conv2d(3, 8, 16, 16), projection=nn.Linear(8, 1))


@pytest.mark.parametrize(
    ("module", "input_size", "options", "expected_reason"),
    [
        (SingleScaleVit(class_token=True), 64, {}, "1 of its 17 tokens have no position in the image"),
        (SingleScaleVit(), (64, 17 * 16), {}, "no tile with extents of 4 to 13 divides its 4×17 grid"),
        (SingleScaleVit(), 96, {"tile": 4}, "the 4×4 tile does not divide its 6×6 grid"),
        (
            create_two_layer_module(project_sequence_first_tokens),
            64,
            {"band_layers": "projection"},
            "the batch is not the first axis",
        ),
        (
            create_two_layer_module(project_column_major_tokens),
            64,
            {"band_layers": "projection"},
            "do not run row by row",
        ),
        (create_pyramid_model(), INPUT_SIZE, {"band_layers": "down"}, "does not commute"),
    ],
)
def test_unsupported_tiling_falls_back_to_channels_with_a_reason(module, input_size, options, expected_reason):
    points = plan_axisq_model(module, input_size, **options)[3]
    [actual_reason] = get_fallback_reasons(points)
    assert expected_reason in actual_reason and not get_tilings(points)


def test_band_options_override_the_default_plan():
    points = plan_axisq_model(create_pyramid_model(), INPUT_SIZE, band_layers=["embed", "*.v"], tile=(2, 5))[3]
    assert get_tilings(points) == dict.fromkeys(["embed", "block.v"], ((8, 10), (2, 5)))
    assert not get_tilings(plan_axisq_model(create_pyramid_model(), INPUT_SIZE, bands="off")[3])
    with pytest.raises(SettingError, match="nothing matches no quantized layer"):
        plan_axisq_model(create_pyramid_model(), INPUT_SIZE, band_layers="nothing")


def test_densely_connected_graph_is_partitioned_into_bounded_blocks():
    def forward(module, x):
        for conv in module.convs:
            x = [*x, conv(torch.cat(x, 1))] if isinstance(x, list) else [conv(x)]
        return x[-1][:, :1]

    convs = nn.ModuleList(nn.Conv2d(2 * index or 3, 2, 3, padding=1) for index in range(20))
    blocks = plan_axisq_model(Lambda(forward, convs=convs), 8)[2]
    assert sum(len(block.layers) for block in blocks) == 20
    assert max(len(block.layers) for block in blocks) <= 12 < max(len(block.inputs) + 2 for block in blocks)


def test_block_outputs_keep_the_batch_as_the_first_axis():
    def forward(module, x):
        tokens = module.embed(x).flatten(2).permute(2, 0, 1)
        return module.second(module.first(tokens).relu()).permute(1, 2, 0)

    module = Lambda(forward, embed=nn.Conv2d(3, 8, 4, 4), first=nn.Linear(8, 8), second=nn.Linear(8, 8))
    assert [block.name for block in plan_axisq_model(module, 16)[2]] == ["embed", "first to second"]


def test_nodes_before_the_stem_do_not_affect_band_planning():
    def forward(module, x):
        queries = module.project(module.queries.expand(x.shape[0], -1, -1))
        standardized_image = (x - x.mean((1, 2, 3), keepdim=True)) / x.std((1, 2, 3), keepdim=True)
        return module.vit(standardized_image) * queries[..., None]

    module = Lambda(forward, vit=SingleScaleVit(), project=nn.Linear(4, 1), queries=nn.Parameter(torch.randn(1, 1, 4)))
    assert len(get_tilings(plan_axisq_model(module, 64)[3])) == 8


def test_encoder_called_twice_gets_bands_in_both_calls():
    module = Lambda(
        lambda module, x: module.vit(x[..., ::2, ::2]).mean((2, 3), keepdim=True) + module.vit(x), vit=SingleScaleVit()
    )
    assert (
        sorted(grid_size for grid_size, _ in get_tilings(plan_axisq_model(module, 128)[3]).values())
        == [(4, 4)] * 8 + [(8, 8)] * 8
    )


def test_per_stage_linear_heads_are_classified_as_decoder():
    def forward(module, x):
        shallow_features = module.stem(x)
        deep_features = module.embed(shallow_features)
        deep_features = module.encode(deep_features.flatten(2).transpose(1, 2))
        return module.fine_head(shallow_features.permute(0, 2, 3, 1))[..., 0] + module.coarse_head(deep_features).mean(
            1, keepdim=True
        )

    layers = {"stem": nn.Conv2d(3, 8, 4, 4), "embed": nn.Conv2d(8, 8, 4, 4), "encode": Transformer(8)}
    points = plan_axisq_model(Lambda(forward, fine_head=nn.Linear(8, 1), coarse_head=nn.Linear(8, 1), **layers), 64)[3]
    assert {name.split(".")[0] for name in get_tilings(points)} == {"encode"}


def test_linear_layers_of_a_decoder_get_channels():
    def forward(module, x):
        deep_features = module.embed(module.stem(x))
        deep_features = (
            module.encode(deep_features.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(deep_features.shape)
        )
        feature_map = module.up(nn.functional.interpolate(deep_features, scale_factor=2))
        return module.decode(feature_map.flatten(2).transpose(1, 2))

    layers = {"stem": nn.Conv2d(3, 8, 4, 4), "embed": nn.Conv2d(8, 8, 8, 8), "up": nn.Conv2d(8, 8, 1)}
    points = plan_axisq_model(Lambda(forward, encode=Transformer(8), decode=Transformer(8), **layers), 128)[3]
    assert {name.split(".")[0] for name in get_tilings(points)} == {"encode"}
