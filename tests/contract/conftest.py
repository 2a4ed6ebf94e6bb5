import functools

import pytest

from tests.support.eight_bit import EightBit
from tests.support.pinned import Pinned
from tests.support.served import Served
from tests.support.training import Training


@pytest.fixture
def pin(device, monkeypatch):
    return functools.partial(Pinned, device, monkeypatch)


@pytest.fixture
def serve(device, monkeypatch):
    return functools.partial(Served, device, monkeypatch)


@pytest.fixture
def train(device, monkeypatch):
    return functools.partial(Training, device, monkeypatch)


@pytest.fixture
def narrow(device, monkeypatch):
    return functools.partial(EightBit, device, monkeypatch)
