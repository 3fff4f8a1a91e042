"""Data sharding and collective operations across the processes that torchrun starts.

Outside `init_process_group` the world size is 1, and this module does not import torch. Inside that context, every
process must make the same collective calls in the same order.
"""

import atexit
import logging
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import reduce
from typing import TYPE_CHECKING, Any

from camoquant._utils.errors import SettingError
from camoquant._utils.packages import wrap_import_errors
from camoquant._utils.progress import log

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class _ProcessGroupState:
    rank: int = 0
    world_size: int = 1
    group: Any = None
    distributed: Any = None
    """The `torch.distributed` module."""


_state = _ProcessGroupState()


@contextmanager
def init_process_group(is_distributed: bool) -> Iterator[None]:
    """Activate a Gloo process group for the duration of the context, if `is_distributed` is set.

    Only rank 0 logs messages below the warning level.
    """
    global _state
    if not is_distributed:
        yield
        return
    with wrap_import_errors():
        from torch import distributed
    # A stage may take hours, and torchrun terminates the other processes when one fails.
    group_options: dict[str, Any] = {"backend": "gloo", "timeout": timedelta(days=7)}
    if not distributed.is_initialized():
        if "WORLD_SIZE" not in os.environ:
            raise SettingError("distributed: start the program with torchrun.")
        distributed.init_process_group(**group_options)
        atexit.register(lambda: distributed.destroy_process_group() if distributed.is_initialized() else None)
    log_level = log.level
    group = distributed.new_group(**group_options)
    _state = _ProcessGroupState(distributed.get_rank(), distributed.get_world_size(), group, distributed)
    log.setLevel(max(log_level, logging.WARNING) if _state.rank else log_level)
    try:
        yield
    finally:
        _state = _ProcessGroupState()
        log.setLevel(log_level)


def get_rank() -> int:
    """Return the rank of this process, or 0 outside a process group."""
    return _state.rank


def get_world_size() -> int:
    """Return the number of processes, or 1 outside a process group."""
    return _state.world_size


def get_shard_indices(item_count: int) -> range:
    """Return this rank's contiguous range of indices into `item_count` items. The range may be empty."""
    return range(_state.rank * item_count // _state.world_size, (_state.rank + 1) * item_count // _state.world_size)


def get_shard[Item](items: Sequence[Item]) -> list[Item]:
    """Return this rank's contiguous shard of `items`."""
    return [items[index] for index in get_shard_indices(len(items))]


def all_gather_items[Item](local_items: Iterable[Item]) -> list[Item]:
    """Concatenate the `local_items` of all processes, in rank order."""
    shards = [list(local_items)] * _state.world_size
    if _state.world_size > 1:
        _state.distributed.all_gather_object(shards, shards[0], _state.group)
    return [item for shard in shards for item in shard]


def all_reduce_items[Item](
    local_items: Sequence[Item | None], reduce_function: Callable[[Any, Any], Any] = operator.add
) -> list[Item]:
    """Reduce `local_items` elementwise across processes with `reduce_function`.

    None entries, which come from a process with an empty shard, are skipped.
    """
    columns = zip(*all_gather_items([local_items]), strict=True)
    return [reduce(reduce_function, (value for value in column if value is not None)) for column in columns]


def all_reduce_sum(tensors: Iterable["Tensor"]) -> None:
    """Sum each of `tensors` across processes, in place."""
    for tensor in tensors if _state.world_size > 1 else ():
        _state.distributed.all_reduce(tensor, group=_state.group)


def all_reduce_mean(local_tensor: "Tensor") -> "Tensor":
    """Return the mean of `local_tensor` across processes.

    The gradient passes to `local_tensor` unscaled, because `average_gradients` averages it afterwards.
    """
    if _state.world_size == 1:
        return local_tensor
    all_reduce_sum([global_sum := local_tensor.detach().contiguous().clone()])
    return local_tensor - local_tensor.detach() + global_sum / _state.world_size


def average_gradients(parameters: Iterable["Tensor"]) -> None:
    """Replace the gradient of each of `parameters` with its mean across processes."""
    for parameter in parameters if _state.world_size > 1 else ():
        if parameter.grad is not None:
            parameter.grad.copy_(all_reduce_mean(parameter.grad))


def run_on_rank_zero[Item](function: Callable[[], Item]) -> Item:
    """Call `function` on rank 0 only, and broadcast the result. The other ranks block until they receive it."""
    result = [function() if _state.rank == 0 else None]
    if _state.world_size > 1:
        _state.distributed.broadcast_object_list(result, 0, _state.group)
    return result[0]  # type: ignore[return-value]
