import subprocess
import sys


def test_an_estimate_of_memory_does_not_import_torch():
    code = (
        "import sys; from cagserver.engines.embedded.budget import kv_budget_bytes;"
        "assert kv_budget_bytes('cpu', 1, memory_bytes=9) > 0 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
