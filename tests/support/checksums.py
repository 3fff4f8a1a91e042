"""A helper that saves an edited ONNX model so that checksum verification passes on loading."""

import json

import onnx

from camoquant.serialization.onnx_checksums import compute_weights_crc32
from camoquant.serialization.onnx_file import METADATA_KEY


def save_with_checksum(model, path):
    """Update the weights checksum in the metadata of `model`, and save `model` to `path`."""
    [entry] = (entry for entry in model.metadata_props if entry.key == METADATA_KEY)
    entry.value = json.dumps(json.loads(entry.value) | {"weights_crc32": compute_weights_crc32(model)})
    onnx.save(model, path)
