import ast
import subprocess
import sys
from pathlib import Path

from cagserver.engines import embedded


def test_the_engine_needs_no_more_than_torch_and_transformers_bring():
    imported = set()
    for path in Path(embedded.__file__).parent.rglob("*.py"):
        if path.parent.name == "compiled":  # imported only for a model on a CPU
            continue
        for statement in ast.parse(path.read_text()).body:
            if isinstance(statement, ast.Import):
                imported |= {alias.name for alias in statement.names}
            elif isinstance(statement, ast.ImportFrom):
                imported.add(statement.module)
    packages = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    assert packages == {"cagserver", "numpy", "safetensors", "tokenizers", "torch", "transformers"}


def test_an_estimate_of_memory_does_not_import_torch():
    code = (
        "import sys; from cagserver.engines.embedded import kv_budget_bytes;"
        "assert kv_budget_bytes('cpu', 1) > 0 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
