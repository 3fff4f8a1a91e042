"""Finding declarations in the modules of a package, so that no list of modules has to be maintained."""

import importlib
import pkgutil
from types import ModuleType


def import_submodules(package: ModuleType) -> list[ModuleType]:
    """Import and return the modules of `package`, in alphabetical order."""
    names = sorted(module.name for module in pkgutil.iter_modules(package.__path__))
    return [importlib.import_module(f"{package.__name__}.{name}") for name in names]


def find_instances[T](package: ModuleType, instance_type: type[T]) -> list[T]:
    """Return each distinct instance of `instance_type` that is a global variable of a module of `package`."""
    values = (value for module in import_submodules(package) for value in vars(module).values())
    return list({id(value): value for value in values if isinstance(value, instance_type)}.values())
