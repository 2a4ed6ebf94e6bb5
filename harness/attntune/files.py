"""Reading text as people save it, and writing files so that a crash loses nothing."""

import codecs
import contextlib
import gc
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

import pydantic

from attntune.errors import InputError

Model = TypeVar("Model", bound=pydantic.BaseModel)


def read_text(path: Path) -> str:
    """UTF-8 with or without a BOM, UTF-16 with one, or Windows-1252; any line ending."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Reading a large file makes many objects and no garbage, and collections slow it by half."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def read_versioned(path: Path, model: type[Model], version: int, what: str, remedy: str) -> Model:
    """A JSON file with a `schema_version` of at most `version`."""
    text = read_text(path)
    with contextlib.suppress(pydantic.ValidationError), _without_collections():
        sound = model.model_validate_json(text)  # the quick way; the rest is for the message
        if "schema_version" in sound.model_fields_set:
            return sound
    try:
        data = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). {remedy}") from None
    found = data.get("schema_version") if isinstance(data, dict) else None
    if not isinstance(found, int):
        raise InputError(f"{path} is not {what}: it has no schema_version. {remedy}")
    if found > version:
        raise InputError(
            f"{path} has schema version {found}, and this attntune reads up to {version}. "
            "Upgrade attntune."
        )
    try:
        return model.model_validate(data)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(str(part) for part in first["loc"])
        raise InputError(f"{path} is not {what}: {place}: {first['msg']}. {remedy}") from None


@contextlib.contextmanager
def open_atomically(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Readers see the old file or the new one. With `durable`, so does the disk after a crash."""
    target = path.resolve()  # a symlink stays a symlink
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
    with open_atomically(path, durable=durable) as file:
        file.write(data)
