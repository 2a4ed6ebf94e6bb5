"""Replacing an earlier export of trials, and no other file."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from attntune.errors import InputError
from attntune.files import open_atomically


def starts_with(path: Path, signature: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(signature.encode())) == signature.encode()


def check_replaceable(path: Path, signature: str) -> None:
    """Only an empty file or an earlier export, known by how it starts, may be overwritten."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file: give --out the name of one.")
    if path.exists() and path.stat().st_size and not starts_with(path, signature):
        raise InputError(
            f"{path} exists and is not an earlier export in this format: "
            "delete it, or choose another --out."
        )


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    with open_atomically(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        yield text
        text.detach()  # flushes it, and leaves the file open
