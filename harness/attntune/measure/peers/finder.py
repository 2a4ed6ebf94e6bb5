"""Which peers this machine has."""

import functools
import importlib

from attntune.measure.peers.base import Peer, first_line
from attntune.measure.peers.fa3 import find_fa3
from attntune.measure.peers.flashinfer import find_flashinfer_peers
from attntune.measure.peers.sdpa import find_sdpa_peers

_PAGED_ONLY = {"fa3": False, "cudnn": False, "fa2": False, "flashinfer": True, "xqa": True}


@functools.cache
def find_peers() -> tuple[Peer, ...]:
    try:
        torch = importlib.import_module("torch")
        missing = None if torch.cuda.is_available() else "PyTorch cannot use a GPU"
    except Exception as error:  # a broken install can raise anything
        missing = f"needs PyTorch ({first_line(error)}); run `pip install torch`"
    if missing:
        return tuple(
            Peer(name, why_missing=missing, paged_only=only) for name, only in _PAGED_ONLY.items()
        )
    return (find_fa3(), *find_sdpa_peers(torch), *find_flashinfer_peers(torch))
