"""Tests that corrupted weights and invalid attributes are rejected on loading."""

import json
import re
import shutil

import onnx
import pytest

import camoquant
from camoquant._utils.errors import ArtifactError
from camoquant.serialization.calibrated_directory import MANIFEST_FILENAME, load_calibrated_directory
from camoquant.serialization.engine_file import EngineInfo
from camoquant.serialization.onnx_file import list_custom_nodes, load_onnx
from support.crashes import RELEASED_ARTIFACTS_DIRECTORY

INVALID_VALUES = [
    ("format-1", "strides", [2**31 - 1] * 2),
    ("format-1", "strides", [0, 1]),
    ("format-1", "pads", [1, 1]),
    ("format-1", "dilations", [-1, 1]),
    ("format-1", "kernel_shape", [9, 9]),
    ("format-1", "channels", 999),
    ("format-1", "bits", 9),
    ("format-1", "bits", 4.5),
    ("format-1", "group", 24),
    ("format-1", "max_multiplier", 127),
    ("format-1", "radius_rank", 200),
    ("format-1", "scope", 3),
    ("format-1", "tau", -1.0),
    ("format-1-axisq", "tile", [0, 4]),
    ("format-1-axisq", "channels", 999),
    ("format-3-auto", "rotation", 7),
    ("format-3-auto", "rotation", 32),
    ("format-3-auto", "bits", 9),
    ("format-3-auto", "channels", 999),
    ("format-3-auto", "spacing", 3),
    ("format-3-auto", "reach", 0.0),
]
INVALID_ONNX_VALUES = [
    ("format-1", "strides", [5, 5]),
    ("format-1-axisq", "tile", [3, 3]),
    ("format-2", "heads", 999),
    ("format-2", "starts", [-8, 0, 0]),
    ("format-2", "maps", 999),
    ("format-2", "patch", [3, 3]),
    ("format-2", "size", [999, 999]),
    ("format-2", "epsilon", float("nan")),
]


def set_attribute(nodes, name, value):
    node, attribute = next(
        (node, attribute) for node in nodes for attribute in node.attribute if attribute.name == name
    )
    attribute.CopyFrom(onnx.helper.make_attribute(name, value))
    return node


@pytest.mark.parametrize(("release", "name", "value"), INVALID_VALUES + INVALID_ONNX_VALUES, ids=str)
def test_invalid_onnx_attribute_is_named(tmp_path, release, name, value):
    model = onnx.load(RELEASED_ARTIFACTS_DIRECTORY / release / "model.onnx")
    node = set_attribute(list_custom_nodes(model), name, value)
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(ArtifactError, match=f"node {re.escape(node.name)} has .*{re.escape(f'{name}={value}')}"):
        load_onnx(tmp_path / "model.onnx")


def test_invalid_attribute_of_standard_operator_is_named(tmp_path):
    model = onnx.load(RELEASED_ARTIFACTS_DIRECTORY / "format-1" / "model.onnx")
    set_attribute([node for node in model.graph.node if node.op_type == "Conv"], "strides", [2**31 - 1, 1])
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(ArtifactError, match=r"strides=\[2147483647, 1\]"):
        load_onnx(tmp_path / "model.onnx")


@pytest.mark.parametrize(("release", "name", "value"), INVALID_VALUES, ids=str)
def test_invalid_manifest_attribute_is_named(tmp_path, release, name, value):
    directory = shutil.copytree(RELEASED_ARTIFACTS_DIRECTORY / release / "calibrated", tmp_path / "calibrated")
    manifest = json.loads((directory / MANIFEST_FILENAME).read_text())
    nodes = (node for node in manifest["graph"]["nodes"] if node["operator"].startswith("camoquant"))
    node = next(node for node in nodes if name in node["kwargs"])
    node["kwargs"][name] = value
    (directory / MANIFEST_FILENAME).write_text(json.dumps(manifest))
    with pytest.raises(ArtifactError, match=re.escape(f"{name}={value}")) as error:
        camoquant.export(directory, tmp_path / "model.onnx")
    assert f"{node['name']} (layer {node['layer']})" in str(error.value)


def test_valid_attribute_edit_in_manifest_fails_graph_checksum(tiny_directory, tmp_path):
    directory = shutil.copytree(tiny_directory, tmp_path / "calibrated")
    text = (directory / MANIFEST_FILENAME).read_text()
    (directory / MANIFEST_FILENAME).write_text(json.dumps(json.loads(text), indent=2, sort_keys=True))
    assert load_calibrated_directory(directory).processing == load_calibrated_directory(tiny_directory).processing
    (directory / MANIFEST_FILENAME).write_text(text.replace('"strides":[2,2]', '"strides":[3,3]'))
    with pytest.raises(ArtifactError, match=r"The graph in .* its checksum differs"):
        load_calibrated_directory(directory)


def test_invalid_engine_metadata_names_the_value():
    metadata = json.loads((RELEASED_ARTIFACTS_DIRECTORY / "format-1" / "model.engine.json").read_text())
    with pytest.raises(ArtifactError, match=r"max_batch: .*the value is -3"):
        EngineInfo.parse_json(json.dumps(metadata | {"max_batch": -3}), "model.engine.json")


def test_zeroed_weight_bytes_fail_prediction(tiny_onnx_files, synthetic_dataset, tmp_path):
    onnx_bytes = bytearray(tiny_onnx_files["fp16"].read_bytes())
    weight_bytes = max((tensor.raw_data for tensor in onnx.load(tiny_onnx_files["fp16"]).graph.initializer), key=len)
    offset = onnx_bytes.index(weight_bytes)
    onnx_bytes[offset : offset + 4096] = bytes(4096)
    (tmp_path / "model.onnx").write_bytes(onnx_bytes)
    with pytest.raises(ArtifactError, match=r"weights in .*model\.onnx are damaged.*checksum differs"):
        camoquant.predict(tmp_path / "model.onnx", synthetic_dataset, tmp_path / "masks")


def test_one_flipped_bit_in_any_initializer_is_detected(tiny_onnx_files, tmp_path):
    model = onnx.load(tiny_onnx_files["fp16"])
    for tensor in model.graph.initializer:
        original_bytes = tensor.raw_data
        tensor.raw_data = original_bytes[:-1] + bytes([original_bytes[-1] ^ 1])
        onnx.save(model, tmp_path / "model.onnx")
        with pytest.raises(ArtifactError, match="checksum differs"):
            load_onnx(tmp_path / "model.onnx")
        tensor.raw_data = original_bytes
