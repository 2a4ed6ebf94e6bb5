import pytest


def on_gpu(*values):
    """A case that the emulator leaves out, to keep the tests quick."""
    return pytest.param(*values, marks=pytest.mark.gpu)
