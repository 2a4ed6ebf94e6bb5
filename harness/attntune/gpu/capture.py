"""What a call that is captured in somebody's CUDA graph must keep for as long as that graph."""

import ctypes
import threading
from typing import Any

from attntune.gpu.driver import api, checked
from attntune.gpu.stream import outside_capture

_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1
_libc = ctypes.CDLL(None)
_libc.calloc.restype = ctypes.POINTER(ctypes.c_long)
_kept: dict[int, "Capture"] = {}  # by the capture's id
_lock = threading.Lock()


class Capture:
    """The driver says when the graph, its copies and their launches are all gone.

    It calls a destructor on a thread of its own, even while Python shuts down. So that destructor
    is C's `time`, which only writes to a word that Python does not own.
    """

    def __init__(self, graph: Any) -> None:
        cuda = api()
        self.kept: list[object] = []
        self.ended_at = _libc.calloc(1, ctypes.sizeof(ctypes.c_long))
        word = ctypes.addressof(self.ended_at.contents)
        destructor = cuda.CUhostFn(ctypes.cast(_libc.time, ctypes.c_void_p).value)
        with outside_capture():
            token = checked(cuda.cuUserObjectCreate(word, destructor, 1, _NO_DESTRUCTOR_SYNC))
            checked(cuda.cuGraphRetainUserObject(graph, token, 1, _MOVE_REFERENCE))


def keep_with_graph(stream: int, owner: object) -> None:
    """The stream must be capturing. `owner` is dropped at a capture after its graph has gone."""
    info = api().cuStreamGetCaptureInfo(stream)
    checked(info)
    capture_id, graph = int(info[2]), info[3]
    with _lock:
        if capture_id not in _kept:
            for ended in [key for key, capture in _kept.items() if capture.ended_at[0]]:
                _libc.free(_kept.pop(ended).ended_at)
            _kept[capture_id] = Capture(graph)
        _kept[capture_id].kept.append(owner)
