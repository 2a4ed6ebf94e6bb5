import contextlib
import time
from pathlib import Path


def _state_and_parent(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    return ["Z", "0"]


def children_of(pid):
    pids = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
    return [child for child in pids if _state_and_parent(child)[1] == str(pid)]


def is_running(pid):
    return _state_and_parent(pid)[0] != "Z"


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
