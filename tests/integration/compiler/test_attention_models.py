"""Tests that the attention of third-party networks and of nn.MultiheadAttention is fused after capture."""

from functools import partial

import onnx
import pytest
import timm
import torch
import transformers
from torch import nn
from torch.nn import functional
from torchvision.models import swin_transformer, vision_transformer

import camoquant
from camoquant.compiler.pipeline import compile_graph
from camoquant.frontend.capture.capture import capture_graph
from camoquant.frontend.models import load_model
from camoquant.ir.analysis.ranges import record_range
from camoquant.ir.example_inputs import create_random_inputs
from camoquant.ir.ops.fused_op import FusedOp
from support.graph_comparison import assert_graphs_are_equivalent

aten = torch.ops.aten
INPUT_SIZE = 32
VIT_OPTIONS = {
    "hidden_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 8,
    "image_size": INPUT_SIZE,
}


class Wrapper(nn.Module):
    """Returns `forward(network, image)` as a feature map of one channel."""

    def __init__(self, network, forward):
        super().__init__()
        self.network, self.forward_network = network, forward
        for parameter in network.parameters():  # Position tables start at zero, and small weights give flat attention.
            nn.init.normal_(parameter, std=0.2)

    def forward(self, image):
        return self.forward_network(self.network, image).reshape(image.shape[0], 1, 4, -1)


def create_transformers_model(config, implementation):
    network = transformers.AutoModel.from_config(config, attn_implementation=implementation)
    return Wrapper(network, lambda network, image: network(image).last_hidden_state)


def create_dinov2(implementation):
    return create_transformers_model(transformers.Dinov2Config(**VIT_OPTIONS), implementation)


def create_dinov3(implementation):
    config = transformers.DINOv3ViTConfig(**VIT_OPTIONS | {"hidden_size": 64}, num_register_tokens=2)
    return create_transformers_model(config, implementation)


def create_beit(implementation):
    config = transformers.BeitConfig(**VIT_OPTIONS, intermediate_size=32, use_relative_position_bias=True)
    return create_transformers_model(config, implementation)


def create_segformer(implementation):
    config = transformers.SegformerConfig(num_encoder_blocks=2, depths=[1, 1], hidden_sizes=[32, 64], sr_ratios=[2, 1])
    return create_transformers_model(config, implementation)


def create_sam_encoder(implementation):
    options = VIT_OPTIONS | {"num_hidden_layers": 2}
    config = transformers.SamVisionConfig(**options, mlp_dim=32, window_size=3, global_attn_indexes=[1])
    return create_transformers_model(config, implementation)


def create_timm_model(model_class, **options):
    network = model_class(img_size=INPUT_SIZE, num_classes=0, **options)
    return Wrapper(network, lambda network, image: network.forward_features(image))


def create_timm_vit(**options):
    return create_timm_model(timm.models.VisionTransformer, patch_size=8, embed_dim=80, depth=1, num_heads=2, **options)


def create_timm_swin(model_class, *, use_sdpa=False):
    module = create_timm_model(model_class, embed_dim=32, depths=[2], num_heads=[2], window_size=4)
    for layer in module.modules():
        layer.fused_attn = use_sdpa
    return module


def create_torchvision_vit():
    network = vision_transformer.VisionTransformer(INPUT_SIZE, 8, 1, 2, 48, 32, num_classes=8)
    return Wrapper(network, lambda network, image: network(image))


def create_torchvision_swin():
    network = swin_transformer.SwinTransformer([4, 4], 32, [2], [2], [4, 4])
    return Wrapper(network.features, lambda network, image: network(image))


def create_multihead_attention(*, has_padding=False):
    def apply_attention(network, image):
        tokens = image.reshape(-1, 48, 64)
        return network(tokens, tokens, tokens, key_padding_mask=tokens[..., 0].sin() > 0.5 if has_padding else None)[0]

    return Wrapper(nn.MultiheadAttention(64, 2, batch_first=True), apply_attention)


def create_masked_sdpa():
    """Capture guards the queries that have no keys, which the fused op does itself."""

    def apply_attention(network, image):
        heads = network(image.reshape(-1, 48, 64)).unflatten(2, (2, 32)).transpose(1, 2)
        is_valid = image[:, :1, :2, :24].reshape(-1, 1, 1, 48).sin() > 0.5
        return functional.scaled_dot_product_attention(heads, heads, heads, is_valid & is_valid.mT).transpose(1, 2)

    return Wrapper(nn.Linear(64, 64), apply_attention)


PLAIN, BIASED = "TokenAttention", "BiasedTokenAttention"
TRANSFORMERS_CASES = {
    "DINOv2": (create_dinov2, [PLAIN]),
    "DINOv3": (create_dinov3, ["RotaryTokenAttention"]),
    "BEiT": (create_beit, [BIASED]),
    "SegFormer": (create_segformer, [PLAIN] * 2),
    "SAM": (create_sam_encoder, ["GridBiasTokenAttention"] * 2),
}
CASES = {
    "masked SDPA": (create_masked_sdpa, ["MaskedTokenAttention"]),
    "MultiheadAttention": (create_multihead_attention, [PLAIN]),
    "MultiheadAttention with padding": (lambda: create_multihead_attention(has_padding=True), ["MaskedTokenAttention"]),
    "timm ViT with norms": (lambda: create_timm_vit(qk_norm=True), [PLAIN]),
    "timm Swin": (lambda: create_timm_swin(timm.models.SwinTransformer, use_sdpa=True), [BIASED] * 2),
    "timm Swin V2": (lambda: create_timm_swin(timm.models.SwinTransformerV2), [BIASED] * 2),
    "torchvision ViT": (create_torchvision_vit, [PLAIN]),
    "torchvision Swin": (create_torchvision_swin, [BIASED] * 2),
} | {
    f"{name} {implementation}": (partial(create_model, implementation), op_types)
    for name, (create_model, op_types) in TRANSFORMERS_CASES.items()
    for implementation in ("eager", "sdpa")
}
FAST_CASE_NAMES = ("masked SDPA", "MultiheadAttention")


@pytest.mark.parametrize(
    "case_name", [pytest.param(name, marks=[] if name in FAST_CASE_NAMES else pytest.mark.slow) for name in CASES]
)
def test_captured_attention_is_fused_and_preserves_the_output(case_name):
    create_model, expected_op_types = CASES[case_name]
    graph = capture_graph(load_model(create_model().eval(), size=INPUT_SIZE, activation="sigmoid"))
    graph.run(*create_random_inputs(graph.signature, 2), executor=record_range)

    compiled_graph = compile_graph(graph, "fp16")
    op_types = [node.target.name for node in compiled_graph.nodes if isinstance(node.target, FusedOp)]
    assert [op_type for op_type in op_types if "Attention" in op_type] == expected_op_types
    assert not compiled_graph.find_calls(aten.amax.default)
    assert_graphs_are_equivalent(graph, compiled_graph, batch_sizes=(1, 4))


def apply_every_addend(layers, image):
    """Apply rotary attention, then attention with a causal mask, key padding and a grid bias."""
    tokens, angles = image.reshape(-1, 48, 64), torch.arange(48.0)[:, None] * torch.linspace(0.1, 1, 16).repeat(2)
    for index, layer in enumerate(layers):
        query, key, value = layer(functional.layer_norm(tokens, [64])).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        if index == 0:
            query, key = (
                x * angles.cos() + torch.cat([-x[..., 16:], x[..., :16]], 3) * angles.sin() for x in (query, key)
            )
        scores = query @ key.mT / 16
        if index == 1:
            scores = scores.masked_fill(torch.ones(48, 48, dtype=torch.bool).triu(1), -torch.inf)
        elif index == 2:
            scores = scores.masked_fill(image[:, :1, :2, :24].reshape(-1, 1, 1, 48) > 1, -1e9)
        elif index == 3:
            scores = scores + (query[..., :6, None] + query[..., None, :8]).flatten(3)
        tokens = tokens + (scores.softmax(3) @ value).transpose(1, 2).flatten(2)
    return tokens


@pytest.mark.slow
def test_every_attention_op_exports_with_parity_and_builds(cpu_kernels, tensorrt_builder, synthetic_dataset, tmp_path):
    module = Wrapper(nn.ModuleList(nn.Linear(64, 192) for _ in range(4)), apply_every_addend)
    directory, onnx_path = tmp_path / "calibrated", tmp_path / "model.onnx"
    options = {"size": INPUT_SIZE, "activation": "sigmoid", "method": "tdq", "rounding": "nearest", "images": 2}
    camoquant.quantize(module, synthetic_dataset, directory, allow_collapse=True, **options)
    camoquant.export(directory, onnx_path)
    op_types = [node.op_type for node in onnx.load(onnx_path).graph.node if "Attention" in node.op_type]
    assert op_types == [f"{prefix}TokenAttention" for prefix in ("Rotary", "Biased", "Masked", "GridBias")]
    report = camoquant.validate(directory, onnx_path, synthetic_dataset, images=2)
    assert report.passed, report
    camoquant.build(onnx_path, tmp_path / "model.engine", mode="native", sm=[89])
