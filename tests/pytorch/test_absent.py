"""PyTorch and Transformers are optional."""

import subprocess
import sys

SCRIPT = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import attntune
for name in attntune.__all__:
    if name not in ("tune", "load_results"):  # slow to import, and far from PyTorch
        getattr(attntune, name)
for use in (attntune.register_transformers, lambda: attntune.flash_attn):
    try:
        use()
    except ModuleNotFoundError as error:
        print(error)
"""


def test_only_what_needs_pytorch_asks_for_it():
    first, second = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).splitlines()
    assert "pip install torch transformers" in first
    assert "torch" in second
