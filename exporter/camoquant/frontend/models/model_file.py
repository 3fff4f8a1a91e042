"""Execution of a model's source file, with the import paths of its repository."""

import ast
import importlib
import runpy
import stat
import sys
import uuid
from pathlib import Path
from types import ModuleType
from typing import Any

REPOSITORY_ROOT_MARKERS = (".git", "pyproject.toml", "setup.py")
MAX_ANCESTOR_COUNT = 3

_added_directories: set[Path] = set()


def run_model_file(path: Path) -> dict[str, Any]:
    """Execute the Python file at `path`, and return its global namespace."""
    path = path.resolve()
    import_nodes = [
        node for node in ast.walk(ast.parse(path.read_bytes(), path)) if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    directories = _list_import_roots(path.parent)
    _evict_shadowed_modules(directories)
    # In model/model.py, `import model.layers` means the directory, which the file would shadow.
    is_shadowed = any(name.startswith(f"{path.stem}.") for node in import_nodes for name in _list_module_names(node))
    new_directories = [directory for directory in directories[int(is_shadowed) :] if str(directory) not in sys.path]
    for directory in new_directories:  # Append ancestors, so that they cannot shadow an installed package.
        sys.path.insert(0 if directory == path.parent else len(sys.path), str(directory))
    _added_directories.update(new_directories)
    importlib.invalidate_caches()
    if not any(getattr(node, "level", 0) for node in import_nodes):
        return runpy.run_path(str(path))
    # A relative import requires a package. Its name is unique, so that it cannot shadow another package.
    package = ModuleType(f"camoquant_model_{uuid.uuid4().hex}")
    package.__path__ = [str(directories[-1])]
    sys.modules[package.__name__] = package
    parts = path.relative_to(directories[-1]).with_suffix("").parts
    return vars(importlib.import_module(".".join([package.__name__, *parts]).removesuffix(".__init__")))


def _list_module_names(node: ast.Import | ast.ImportFrom) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [node.module] if node.module and not node.level else []


def _list_import_roots(directory: Path) -> list[Path]:
    """Return `directory` and its ancestors up to the repository root, stopping below a shared directory like /tmp."""
    roots = [directory]
    for parent in directory.parents:
        child = roots[-1]
        is_root = len(roots) > MAX_ANCESTOR_COUNT or any(
            (child / marker).exists() for marker in REPOSITORY_ROOT_MARKERS
        )
        is_shared = parent == parent.parent or parent.stat().st_mode & stat.S_ISVTX
        if is_shared or "." in child.name or (is_root and not (child / "__init__.py").exists()):
            break
        roots.append(parent)
    return roots


def _evict_shadowed_modules(directories: list[Path]) -> None:
    """Unload earlier models' modules whose names also exist in `directories`, such as the common name `lib`."""
    stale_directories = _added_directories.difference(directories)
    shadowed_names = {
        name
        for name, module in list(sys.modules.items())
        if "." not in name
        and isinstance(module, ModuleType)
        and (spec := vars(module).get("__spec__"))
        and any(
            Path(module_path).parent in stale_directories
            for module_path in spec.submodule_search_locations or [spec.origin or ""]
        )
        and any((directory / name).is_dir() or (directory / f"{name}.py").is_file() for directory in directories)
    }
    for name in [name for name in sys.modules if name.partition(".")[0] in shadowed_names]:
        del sys.modules[name]
    sys.path[:] = [entry for entry in sys.path if Path(entry) not in stale_directories]
