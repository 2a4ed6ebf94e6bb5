import functools

import pytest

from tests.support.pinned import Pinned


@pytest.fixture
def pin(device, monkeypatch):
    return functools.partial(Pinned, device, monkeypatch)
