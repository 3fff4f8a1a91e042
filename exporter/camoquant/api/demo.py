"""The `demo` command: `deploy` on the reference model."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from camoquant._utils.options import BuildMode, DeployTarget
from camoquant._utils.progress import log
from camoquant._utils.storage.temporary import create_scratch_directory
from camoquant.api.deploy import deploy
from camoquant.api.deployment import Deployment
from camoquant.data.samples import find_split
from camoquant.data.synthetic import write_synthetic_samples
from camoquant.frontend.zoo import REFERENCE_MODEL_NAME

SYNTHETIC_SAMPLE_COUNT = 32
SYNTHETIC_DATA_LABEL = (
    "synthetic images generated from CC0 textures, which test the pipeline but do not measure accuracy"
)


def demo(
    data: str | Path | None = None,
    output: str | Path = ".",
    *,
    target: DeployTarget = "auto",
    mode: BuildMode = "auto",
    sm: Sequence[int] = (),
    force: bool = False,
) -> Deployment:
    """Deploy the reference model with `effort="low"`.

    Args:
        data: A data set directory with train and test splits. Defaults to synthetic images, which test the pipeline but
            do not measure accuracy.
        output: The directory in which `calib_cache/` and `engines/` are written.
        target: `tensorrt`, `onnxruntime` or `auto`, as in `deploy`.
        mode: The engine's build mode, as in `build`.
        sm: The engine's target compute capabilities, as in `build`.
        force: Whether to replace a protected result, as in `deploy`.

    Returns:
        The output paths, and the parity, accuracy and latency results.

    Raises:
        DataError: `data` has no train or no test split, or an image or a mask is invalid.
        CamoquantError: A stage of `deploy` fails.
    """
    deploy_reference = partial(
        deploy, REFERENCE_MODEL_NAME, output=output, target=target, mode=mode, sm=sm, force=force, effort="low"
    )
    if data is not None:
        return deploy_reference(*(find_split(Path(data), split) for split in ("train", "test")), name="demo")
    log.info("--data is not set: using %s", SYNTHETIC_DATA_LABEL)
    with create_scratch_directory() as scratch_directory:
        train_directory, test_directory = Path(scratch_directory, "train"), Path(scratch_directory, "test")
        write_synthetic_samples(train_directory, SYNTHETIC_SAMPLE_COUNT, seed=0)
        write_synthetic_samples(test_directory, SYNTHETIC_SAMPLE_COUNT, seed=1)
        return deploy_reference(train_directory, test_directory, name="demo-scenes", data_label=SYNTHETIC_DATA_LABEL)
