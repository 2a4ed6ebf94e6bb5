import os

import pytest


def on_gpu(*values):
    """A case that the emulator leaves out, to keep the tests quick."""
    return pytest.param(*values, marks=pytest.mark.gpu)


def all_or_one(*cases):
    """`ALL_DEFAULTS=1` takes them all, as CI does."""
    return cases if os.environ.get("ALL_DEFAULTS") else cases[:1]
