"""A helper that runs one ONNX node through its TensorRT plugin on the emulator.

The C++ side is plugins/emulator/plugin_harness.cpp.
"""

import ctypes

from camoquant.backends.native.plugin_library import build_emulator_library
from camoquant.backends.torch.kernels import DATA_TYPE_IDS, TensorDescriptor, create_attribute_descriptors
from camoquant.serialization.onnx_file import get_node_attributes


def run_plugin(include_directory, node, inputs, outputs):
    """Create, serialize, recreate and enqueue the plugin of `node`.

    The ctypes descriptors have the same memory layout as TensorRT's structures.

    Args:
        include_directory: The directory of the TensorRT headers.
        node: The ONNX node, including the `plugin_namespace` and `plugin_version` attributes.
        inputs: The operands, as CPU tensors.
        outputs: Preallocated CPU tensors, which the plugin overwrites.

    Returns:
        None on success, or the name of the plugin method that failed.
    """
    attributes = get_node_attributes(node)
    creator_key = node.op_type.encode(), attributes.pop("plugin_namespace"), attributes.pop("plugin_version")
    descriptors = [
        TensorDescriptor(tensor.ndim, tuple(tensor.shape), DATA_TYPE_IDS[tensor.dtype], tensor.data_ptr())
        for tensor in (*inputs, *outputs)
    ]
    run_harness = ctypes.CDLL(str(build_emulator_library(include_directory))).camoquant_run_plugin
    run_harness.restype = ctypes.c_char_p
    tensor_counts = len(inputs), len(outputs)
    failed_method = run_harness(
        *creator_key,
        create_attribute_descriptors(attributes),
        len(attributes),
        (TensorDescriptor * len(descriptors))(*descriptors),
        *tensor_counts,
    )
    return failed_method and failed_method.decode()
