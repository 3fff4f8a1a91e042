"""The process that calls TensorRT's builder: `python -m camoquant.backends.tensorrt.builder_process DIRECTORY`."""

import importlib
import sys
from pathlib import Path
from typing import Any

from camoquant._utils.options import Builder
from camoquant._utils.records import Record
from camoquant.backends.tensorrt.target import TENSORRT_RTX_BUILDER

JOB_FILENAME = "job.json"
MODEL_FILENAME = "model.onnx"
ENGINE_FILENAME = "model.engine"
VERSION_FILENAME = "version.txt"


class BatchProfile(Record):
    """An engine accepts batch sizes from 1 to `max`, and its tactics are timed at `opt`."""

    opt: int
    max: int

    def list_batch_sizes(self) -> list[int]:
        """Return the distinct sizes among the minimum, `opt` and `max`, in increasing order."""
        return sorted({1, self.opt, self.max})


class BuildJob(Record):
    """The build settings that the parent process passes to the builder process."""

    builder: Builder
    architectures: list[int]
    library: Path | None
    embed_library: bool
    plugin_nodes: list[str]
    """The names of the nodes that must become plugin layers."""
    batch_profile: BatchProfile


def configure_builder(trt: Any, builder: Any, job: BuildJob) -> Any:
    """Return the IBuilderConfig for a build, and load the plugin library if there is one.

    Args:
        trt: The `tensorrt` or `tensorrt_rtx` module.
        builder: The IBuilder.
        job: The build settings.
    """
    config = builder.create_builder_config()
    # TF32 rounds a matmul's operands to 11 bits, which changes the codes after a Hadamard rotation or a DCT.
    config.clear_flag(trt.BuilderFlag.TF32)
    if job.library:
        if not builder.get_plugin_registry().load_library(str(job.library)):
            sys.exit(f"TensorRT cannot load the plugin library {job.library}.")
        if job.embed_library:
            config.plugins_to_serialize = [str(job.library)]
    if job.builder == TENSORRT_RTX_BUILDER:
        config.num_compute_capabilities = len(job.architectures)
        for index, architecture in enumerate(job.architectures):
            config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{architecture}"), index)
    return config


def set_batch_profile(profile: Any, network: Any, batch_profile: BatchProfile) -> None:
    """Set the shape range of each input that has a dynamic batch dimension.

    Args:
        profile: The IOptimizationProfile to modify.
        network: The INetworkDefinition.
        batch_profile: The optimal and maximum batch sizes.
    """
    for tensor in map(network.get_input, range(network.num_inputs)):
        batch_dim, *sample_shape = tensor.shape
        if batch_dim == -1:
            profile.set_shape(
                tensor.name, [1, *sample_shape], [batch_profile.opt, *sample_shape], [batch_profile.max, *sample_shape]
            )


def main(directory: Path) -> None:
    """Build the model and job in `directory`, and write the engine and the builder's version to that directory."""
    job = BuildJob.parse_json((directory / JOB_FILENAME).read_text(), JOB_FILENAME)
    trt = importlib.import_module(job.builder)
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    config = configure_builder(trt, builder, job)

    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(directory / MODEL_FILENAME)):
        sys.exit("\n".join(str(parser.get_error(index)) for index in range(parser.num_errors)))
    # If no plugin matches a node's name and version, the parser silently falls back to the function body.
    plugin_layer_names = {layer.name for layer in network if layer.type == trt.LayerType.PLUGIN_V3}
    if missing_nodes := [name for name in job.plugin_nodes if name not in plugin_layer_names]:
        sys.exit(
            f"{len(missing_nodes)} of {len(job.plugin_nodes)} custom nodes are not plugin layers, "
            f"such as {missing_nodes[0]}."
        )

    profile = builder.create_optimization_profile()
    set_batch_profile(profile, network, job.batch_profile)
    config.add_optimization_profile(profile)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        sys.exit("TensorRT's builder returned no engine.")
    (directory / ENGINE_FILENAME).write_bytes(engine)
    (directory / VERSION_FILENAME).write_text(trt.__version__)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
