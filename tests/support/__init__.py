import os
import shutil

# Triton reads this when it is imported, as it is by transformers.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"
