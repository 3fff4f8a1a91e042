"""Deploy architectures from timm, torchvision, transformers and segmentation_models_pytorch, and print a table.

The weights are random, so a row shows that the architecture deploys, but does not measure accuracy. Each result is
appended to RESULTS, and a later run skips the architectures that have passed there.
"""

import json
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import segmentation_models_pytorch
import timm
import torch
import torchvision
import transformers
from tables import print_header, print_row
from torch import Tensor, nn

import camoquant
from camoquant._utils.options import BuildMode
from camoquant.data.synthetic import write_synthetic_samples

IMAGE_SIZE = 64
RECIPE: dict[str, Any] = {"method": "tdq", "rounding": "nearest", "bits": "w8a8", "allow_collapse": True}


class LinearHead(nn.Module):
    """A 1 × 1 convolution on the feature map that `get_features` extracts from `backbone`."""

    def __init__(self, backbone: nn.Module, get_features: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.backbone, self.get_features = backbone.eval(), get_features
        self.head = nn.Conv2d(get_features(backbone, torch.zeros(1, 3, IMAGE_SIZE, IMAGE_SIZE)).shape[1], 1, 1)

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.get_features(self.backbone, image))


def build_timm_backbone(name: str, **options: Any) -> nn.Module:
    """Create the timm model `name`, with the constructor arguments `options` and a linear head."""
    backbone = timm.create_model(name, num_classes=0, **options)
    return LinearHead(backbone, lambda model, image: model.forward_intermediates(image, indices=1)[1][0])


def build_torchvision_backbone(name: str) -> nn.Module:
    """Create the torchvision classifier `name`, with a linear head on its features."""
    return LinearHead(torchvision.models.get_model(name), lambda model, image: model.features(image))


def build_torchvision_segmenter(name: str) -> nn.Module:
    """Create the torchvision segmentation model `name`, with one class."""
    return torchvision.models.get_model(name, weights_backbone=None, num_classes=1)


def build_transformers_backbone(model_type: str, **options: Any) -> nn.Module:
    """Create the transformers backbone `model_type`, with the configuration `options` and a linear head."""
    backbone = transformers.AutoBackbone.from_config(transformers.AutoConfig.for_model(model_type, **options))
    return LinearHead(backbone, lambda model, image: model(image).feature_maps[-1])


def build_transformers_segmenter(model_type: str, **options: Any) -> nn.Module:
    """Create the transformers segmentation model `model_type`, with the configuration `options` and one class."""
    config = transformers.AutoConfig.for_model(model_type, num_labels=1, **options)
    return transformers.AutoModelForSemanticSegmentation.from_config(config)


def build_smp_segmenter(name: str) -> nn.Module:
    """Create the segmentation_models_pytorch architecture `name`, with a small ResNet encoder."""
    return segmentation_models_pytorch.create_model(name, "tu-test_resnet", encoder_weights=None)


SINGLE_BLOCK_DEPTHS = [1, 1, 1, 1]
SMALL_VIT_OPTIONS = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "image_size": IMAGE_SIZE}
SMALL_PYRAMID_OPTIONS = {"depths": SINGLE_BLOCK_DEPTHS, "hidden_sizes": [16, 32, 64, 128]}

TIMM_OPTIONS: dict[str, dict[str, Any]] = {
    "vit_tiny_patch16_224": {"img_size": IMAGE_SIZE, "depth": 2},
    "eva02_tiny_patch14_224": {"img_size": IMAGE_SIZE, "patch_size": 16, "depth": 2},
    "xcit_nano_12_p16_224": {"img_size": IMAGE_SIZE, "depth": 2},
    "test_mambaout": {},
    "convnext_atto": {"depths": SINGLE_BLOCK_DEPTHS},
    "pvt_v2_b0": {"depths": SINGLE_BLOCK_DEPTHS},
    "inception_next_atto": {"depths": SINGLE_BLOCK_DEPTHS},
    "edgenext_xx_small": {"depths": [1, 2, 2, 2]},
    "efficientvit_b0": {"depths": [1, 1, 1, 1, 1]},
    "test_efficientnet": {},
    "test_nfnet": {},
    "test_byobnet": {},
}
TRANSFORMERS_BACKBONE_OPTIONS: dict[str, dict[str, Any]] = {
    "dinov2": {"patch_size": 16, **SMALL_VIT_OPTIONS},
    "beit": {"use_relative_position_bias": True, **SMALL_VIT_OPTIONS},
    "vitdet": {
        "window_size": 3,
        "window_block_indices": [0],
        "use_relative_position_embeddings": True,
        **SMALL_VIT_OPTIONS,
    },
    "swin": {"depths": [2, 1], "num_heads": [1, 2], "embed_dim": 32, "window_size": 4},
    "convnextv2": SMALL_PYRAMID_OPTIONS,
    "focalnet": {"embed_dim": 16, **SMALL_PYRAMID_OPTIONS},
    "bit": {"depths": SINGLE_BLOCK_DEPTHS, "hidden_sizes": [128, 128, 256, 256]},
}

ARCHITECTURES: dict[str, Callable[[], nn.Module]] = {
    **{f"timm/{name}": partial(build_timm_backbone, name, **options) for name, options in TIMM_OPTIONS.items()},
    **{
        f"transformers/{name}": partial(build_transformers_backbone, name, **options)
        for name, options in TRANSFORMERS_BACKBONE_OPTIONS.items()
    },
    "transformers/segformer": partial(build_transformers_segmenter, "segformer", depths=SINGLE_BLOCK_DEPTHS),
    **{
        f"smp/{name}": partial(build_smp_segmenter, name)
        for name in ("Unet", "UnetPlusPlus", "FPN", "PSPNet", "Linknet", "DeepLabV3Plus", "UPerNet")
    },
    **{
        f"torchvision/{name}": partial(build_torchvision_backbone, name)
        for name in ("alexnet", "squeezenet1_1", "mobilenet_v2")
    },
    "torchvision/lraspp_mobilenet_v3_large": partial(build_torchvision_segmenter, "lraspp_mobilenet_v3_large"),
}


def deploy_architecture(name: str, data_directory: Path, mode: BuildMode) -> dict[str, Any]:
    """Deploy one architecture, and return its JSON result, which holds the traceback on an error.

    Args:
        name: A key of `ARCHITECTURES`.
        data_directory: The synthetic samples for calibration and validation.
        mode: The engine build mode.
    """
    torch.manual_seed(0)
    start_time = time.process_time()
    try:
        module = ARCHITECTURES[name]()
        # With BatchNorm's default statistics, the activations of a randomly initialized network vanish.
        torch.optim.swa_utils.update_bn([torch.randn(8, 3, IMAGE_SIZE, IMAGE_SIZE)], module)
        with tempfile.TemporaryDirectory() as output_directory:
            result = camoquant.deploy(
                module,
                data_directory,
                data_directory,
                output_directory,
                size=IMAGE_SIZE,
                activation="sigmoid",
                mode=mode,
                **RECIPE,
            )
    except Exception as error:  # Reported in the table, so that one failure does not end the sweep.
        return {"name": name, "passed": False, "details": "".join(traceback.format_exception(error))}
    assert result.engine and result.calibration
    return {
        "name": name,
        "passed": result.passed,
        "parity_passed": result.parity.passed,
        "engine": result.engine.mode,
        "low_bit_share": result.calibration.coverage.low_bit_share,
        "cpu_seconds": round(time.process_time() - start_time),
        "details": "" if result.passed else str(result),
    }


def print_result(result: dict[str, Any]) -> None:
    """Print the table row for `result`, a return value of `deploy_architecture`."""
    if "engine" not in result:
        print_row(result["name"], "error", result["details"].splitlines()[-1], "", "")
        return
    statuses = ("passed" if result[key] else "failed" for key in ("passed", "parity_passed"))
    print_row(result["name"], *statuses, result["engine"], f"{result['low_bit_share']:.0%}")


@click.command(help=__doc__)
@click.argument("results_path", metavar="RESULTS", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--only",
    "selected_names",
    multiple=True,
    type=click.Choice(list(ARCHITECTURES)),
    help="Deploy only this architecture.",
)
@click.option("--mode", type=click.Choice(["plugin", "native"]), default="plugin", show_default=True)
def main(results_path: Path, selected_names: tuple[str, ...], mode: BuildMode) -> None:
    results_path.touch()
    result_by_name = {result["name"]: result for result in map(json.loads, results_path.read_text().splitlines())}
    names = selected_names or list(ARCHITECTURES)
    print_header("Architecture", "Status", "Parity", "Engine", "Low-bit MACs")
    with tempfile.TemporaryDirectory() as data_directory:
        write_synthetic_samples(Path(data_directory), 2, seed=0)
        for name in names:
            if name not in result_by_name or not result_by_name[name]["passed"]:
                result_by_name[name] = deploy_architecture(name, Path(data_directory), mode)
                with results_path.open("a") as results_file:
                    print(json.dumps(result_by_name[name]), file=results_file)
            print_result(result_by_name[name])
    click.echo(f"\n{sum(result_by_name[name]['passed'] for name in names)} of {len(names)} architectures deploy.")


if __name__ == "__main__":
    main()
