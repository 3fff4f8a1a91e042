"""The model zoo: built-in networks that can be selected by name."""

from typing import NamedTuple

from camoquant._utils.options import ModelOptions


class ZooEntry(NamedTuple):
    """The factory and default options of a zoo model."""

    factory: str
    """The callable that creates the network, as `package.module:callable`."""
    options: ModelOptions
    """The preprocessing and postprocessing that the model's authors use."""
    checkpoint_instructions: str | None = None
    """Instructions for obtaining a checkpoint, or None if `factory` loads the weights."""


REFERENCE_MODEL_NAME = "swin-tiny-cod"

ZOO = {
    REFERENCE_MODEL_NAME: ZooEntry("camoquant.frontend.zoo.swin_tiny_cod:load_pretrained_model", {"size": 224}),
    "camoformer-p": ZooEntry(
        "camoquant.frontend.zoo.camoformer:CamoFormer",
        {
            "size": 384,
            "channels": "bgr",
            "mean": (124.55 / 255, 118.90 / 255, 102.94 / 255),
            "std": (56.77 / 255, 55.97 / 255, 57.50 / 255),
            "resize": "opencv-float",
        },
        "Its authors link to the PVTv2-B4 checkpoint from https://github.com/HVision-NKU/CamoFormer.",
    ),
    "cfrn": ZooEntry(
        "camoquant.frontend.zoo.cfrn:Cfrn",
        {"size": 384, "postprocess": "min-max"},
        "Its authors publish no checkpoint: train one with their code, at https://github.com/SongZeHNU/CFRN.",
    ),
    "escnet": ZooEntry(
        "camoquant.frontend.zoo.escnet:EscNet",
        {"size": 416, "resize": "opencv", "postprocess": "threshold"},
        "Its authors publish a checkpoint at https://github.com/suy9/ESCNet/releases.",
    ),
}
