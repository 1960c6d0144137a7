import ast
import sys
from pathlib import Path

from cagserver import kernels


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ("." * node.level + f"{node.module}.{alias.name}" for alias in node.names)


def test_the_kernels_need_nothing_that_vllms_environment_lacks():
    root, packages = Path(kernels.__file__).parent, {}
    for path in root.rglob("*.py"):
        outside = (name for name in imported_by(path) if not name.startswith("cagserver.kernels."))
        found = {name.partition(".")[0] for name in outside} - sys.stdlib_module_names
        packages.setdefault(path.parent.name, set()).update(found)
    assert packages == {
        "kernels": {"torch"},
        "gpu": {"torch", "triton"},
        "cpu": {"torch", "llvmlite"},
    }
