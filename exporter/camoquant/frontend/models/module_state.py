"""Use of a caller's module without side effects: as a deep copy, or in place with its state restored afterward."""

import copy
import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_MODULE_LOCK = threading.RLock()
"""Prevents a thread from copying or borrowing a module while another thread has borrowed the same module."""


def copy_module(module: nn.Module) -> nn.Module:
    """Deep-copy `module`, including non-leaf tensors, with its hooks and closures bound to the copy."""
    # A class's methods are not copied, so the global dictionaries that they may read stay shared.
    namespaces = (getattr(cls.forward, "__globals__", {}) for cls in {type(child) for child in module.modules()})
    memo = {
        id(value): value for namespace in namespaces for value in list(namespace.values()) if isinstance(value, dict)
    }
    with _MODULE_LOCK, _DetachOnCopy():
        module_copy = copy.deepcopy(module, memo)
    copies = {key: value for key, value in memo.items() if key not in (id(value), id(memo))}
    for value in list(copies.values()):
        container = value if isinstance(value, dict | list) else getattr(value, "__dict__", None)
        if isinstance(container, dict | list):
            for key, item in list(container.items() if isinstance(container, dict) else enumerate(container)):
                if isinstance(item, FunctionType):
                    container[key] = _rebind_references(item, copies)
    return module_copy


class _DetachOnCopy(TorchFunctionMode):
    """Detaches non-leaf tensors, such as weight_norm's weight or a cached feature, which torch cannot deep-copy."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _rebind_references(value: Any, copies: dict[int, Any]) -> Any:
    """Return `value` with its references redirected by the deepcopy memo `copies`, or unchanged if none is affected."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, MethodType) and id(value.__self__) in copies:
        return MethodType(value.__func__, copies[id(value.__self__)])
    if type(value) in (list, tuple) and any(isinstance(item, nn.Module) and id(item) in copies for item in value):
        return type(value)(copies.get(id(item), item) for item in value)
    if isinstance(value, CellType):
        try:
            contents = _rebind_references(value.cell_contents, copies)
        except ValueError:  # The variable is not assigned yet.
            return value
        return copies.setdefault(id(value), value if contents is value.cell_contents else CellType(contents))
    if not isinstance(value, FunctionType):
        return value
    copies[id(value)] = value  # Ends the recursion for a function that refers to itself.
    namespace = value.__globals__
    rebound_globals = {
        name: copies[id(namespace[name])]
        for name in value.__code__.co_names
        if name in namespace and id(namespace[name]) in copies
    }
    rebound_globals = {name: item for name, item in rebound_globals.items() if item is not namespace[name]}
    defaults = value.__defaults__ and tuple(_rebind_references(item, copies) for item in value.__defaults__)
    cells = value.__closure__ and tuple(_rebind_references(cell, copies) for cell in value.__closure__)
    original_references = (*(value.__defaults__ or ()), *(value.__closure__ or ()))
    if not rebound_globals and all(map(operator.is_, original_references, (*(defaults or ()), *(cells or ())))):
        return value
    function = FunctionType(
        value.__code__, namespace | rebound_globals if rebound_globals else namespace, value.__name__, defaults, cells
    )
    function.__kwdefaults__, function.__dict__ = value.__kwdefaults__, dict(value.__dict__)
    copies[id(value)] = function
    return function


@contextmanager
def borrow_module(module: nn.Module, prepare_module: Callable[[nn.Module], None]) -> Iterator[nn.Module]:
    """Yield `module` after `prepare_module(module)`. On exit, restore its attributes, storage and gradients."""
    with _MODULE_LOCK:
        containers: list[Any] = [vars(child) for child in module.modules()]
        containers += [
            value for attributes in containers for value in attributes.values() if isinstance(value, dict | list)
        ]
        saved_contents = [list(item.items()) if isinstance(item, dict) else list(item) for item in containers]
        saved_tensors = [(tensor, tensor.data) for tensor in (*module.parameters(), *module.buffers())]
        saved_gradients = [(parameter, parameter.grad) for parameter in module.parameters()]
        try:
            for parameter, _ in saved_gradients:
                parameter.grad = None
            for tensor, original_data in saved_tensors:
                tensor.data = original_data.to("cpu", copy=True)
            prepare_module(module)
            yield module
        finally:
            for container, content in zip(containers, saved_contents, strict=True):
                _restore_container(container, content)
            for tensor, original_data in saved_tensors:
                tensor.data = original_data
            for parameter, gradient in saved_gradients:
                parameter.grad = gradient


def _restore_container(container: Any, content: list[Any]) -> None:
    """Restore `container` to `content`, writing only changed entries: it may be immutable or used by another thread."""
    if isinstance(container, list):
        if list(map(id, container)) != list(map(id, content)):
            container[:] = content
        return
    for key in container.keys() - dict(content).keys():
        del container[key]
    for key, value in content:
        if key not in container or container[key] is not value:
            container[key] = value
