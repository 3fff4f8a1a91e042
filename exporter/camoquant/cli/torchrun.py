"""The per-process environment of a command that torchrun started."""

import os

from camoquant._utils.errors import SettingError

DISTRIBUTED_COMMANDS = ("quantize", "evaluate")


def is_distributed() -> bool:
    """Return whether this is one of several processes that torchrun started."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ["WORLD_SIZE"] != "1"


def is_rank_zero() -> bool:
    """Return whether this process prints the result, as the only process or as rank 0."""
    return not is_distributed() or os.environ["RANK"] == "0"


def configure_worker(command_name: str) -> None:
    """Restrict this process to one GPU and to its fraction of the cores. Must be called before torch is imported.

    Raises:
        SettingError: `command_name` is not in `DISTRIBUTED_COMMANDS`.
    """
    if command_name not in DISTRIBUTED_COMMANDS:
        raise SettingError(
            f"Only {' and '.join(DISTRIBUTED_COMMANDS)} run in several processes. Run {command_name} without torchrun."
        )
    local_rank = int(os.environ["LOCAL_RANK"])
    if (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        os.environ["CUDA_VISIBLE_DEVICES"] = str(local_rank)
    else:
        device_ids = visible_devices.split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = device_ids[local_rank % len(device_ids)]
    if os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun's default, regardless of the core count.
        from camoquant._utils.threads import CORE_COUNT

        os.environ["OMP_NUM_THREADS"] = str(CORE_COUNT)
