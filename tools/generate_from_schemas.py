"""Write the C++ tables and checks, and the operator reference, from the schemas in camoquant/ir/schemas."""

import argparse
import sys
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(REPOSITORY_ROOT / "exporter"))  # This checkout's schemas, whichever release is installed.

from schema_codegen import cpp_checks, cpp_tables, reference_page  # noqa: E402

GENERATORS = {
    "plugins/common/generated/constants.h": cpp_tables.generate_constants,
    "plugins/nodes/generated/op_types.h": cpp_tables.generate_enums,
    "plugins/nodes/generated/op_tables.cpp": cpp_tables.generate_tables,
    "plugins/nodes/generated/op_checks.h": cpp_checks.generate_checks,
    "plugins/nodes/generated/output_shapes.h": cpp_checks.generate_shape_inference,
    "docs/reference/operators.md": reference_page.generate_reference,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file is stale")
    parser.add_argument("--root", type=Path, default=REPOSITORY_ROOT, help="the directory with plugins/ and docs/")
    arguments = parser.parse_args()
    stale_names = []
    for name, generate_content in GENERATORS.items():
        path, content = arguments.root / name, generate_content().encode()
        if path.is_file() and path.read_bytes() == content:
            continue
        stale_names.append(name)
        if not arguments.check:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            print(f"Wrote {name}")
    if arguments.check and stale_names:
        sys.exit(f"Stale: {', '.join(stale_names)}. Run `python tools/generate_from_schemas.py`.")


if __name__ == "__main__":
    main()
