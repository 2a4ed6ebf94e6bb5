"""A command replaces an output file only if attntune wrote it and nobody has changed it since.

That holds for `export`, `report`, `compare --out` and `nightly`. Otherwise the command names the
file and replaces nothing, unless you pass `--force`. A replaced file keeps its mode, and a link
stays a link. Files of your own in an exported folder stay.

To tell, attntune lists the checksums of its outputs in `.attntune-checksums`, in their folder.
Commit or copy that file with them. An exported C++ folder needs only its manifest. A file that has
no checksum but starts like an output of attntune may have been edited, so it is copied to
`NAME.1.bak` and then replaced.
"""

import hashlib
import itertools
import logging
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO
from urllib.parse import quote

from attntune.errors import InputError
from attntune.files import move_into_place, new_draft

# It is only appended to, before any file is replaced, so no kill or second writer can outdate it.
CHECKSUMS_FILE = ".attntune-checksums"
# How each output starts: report, summary, table, schema, CSV and T4.
_OUR_FORMATS = re.compile(
    rb'<!doctype html>.*?<title>attntune report<|# attntune: |\{"schema_version":\d+,\n"\$schema":'
    rb'|\{\n  "\$schema".*"An attntune dispatch table|\xef\xbb\xbf"run","study","gpu","replayed",'
    rb'|\{"attntune_export": ',
    re.DOTALL,
)
_SIGNATURE_BYTES = 1 << 16


class Outputs:
    """Files in one folder. On leaving the `with` block, all are put in place in order, or none."""

    def __init__(self, folder: Path, force: bool, known: Mapping[str, str] | None = None) -> None:
        """`known` has the SHA-256 of further files that attntune wrote there, by name."""
        if folder.exists() and not folder.is_dir():
            raise InputError(f"Cannot write into {folder}, which is a file. Choose another --out.")
        self._folder, self._force, self._known = folder, force, dict(known or {})
        self._drafts: dict[str, Path | None] = {}  # None for a file that is to be deleted

    def __enter__(self) -> "Outputs":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None:
                self._commit()
        finally:
            for draft in filter(None, self._drafts.values()):
                draft.unlink(missing_ok=True)

    def write(self, name: str, data: bytes) -> None:
        self._draft(name).write_bytes(data)

    def open(self, name: str) -> TextIO:
        return self._draft(name).open("w", encoding="utf-8", errors="replace", newline="")

    def remove_unless_written(self, name: str) -> None:
        """For a file of an earlier export, which this one may no longer have."""
        if (self._folder / name).is_file():
            self._drafts.setdefault(name, None)

    def _draft(self, name: str) -> Path:
        path = self._folder / name
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file. Choose another --out.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._drafts[name] = draft = new_draft(path.resolve())
        return draft

    def _commit(self) -> None:
        checksums = self._folder / CHECKSUMS_FILE
        listed = set(checksums.read_text(errors="replace").split() if checksums.exists() else ())
        listed |= {f"{sha256}:{quote(name)}" for name, sha256 in self._known.items()}
        new = {_entry(name, draft) for name, draft in self._drafts.items() if draft}
        unlisted = [] if self._force else self._check(listed, new)

        with checksums.open("a") as file:
            file.write("".join(f"\n{entry}" for entry in sorted(new - listed)))
            file.flush()
            os.fsync(file.fileno())
        for path in unlisted:
            _back_up(path)
        for name, draft in self._drafts.items():
            if draft:
                move_into_place(draft, (self._folder / name).resolve())
            else:
                (self._folder / name).unlink()

    def _check(self, listed: set[str], new: set[str]) -> list[Path]:
        """Refuses to lose a user's file. Returns those in our formats that have no checksum.

        They may have been copied here without their checksums. Whether they were edited cannot be
        told, and a refusal would stop unattended jobs, so they are backed up.
        """
        names, intact = {entry.partition(":")[2] for entry in listed}, listed | new
        unlisted, refused = [], []
        for name in self._drafts:
            path = self._folder / name
            if not path.exists() or not path.stat().st_size or _entry(name, path) in intact:
                continue
            with path.open("rb") as file:
                in_our_format = _OUR_FORMATS.match(file.read(_SIGNATURE_BYTES))
            if quote(os.fsencode(name)) in names:
                refused.append(f"{path} has been changed since attntune wrote it.")
            elif in_our_format:
                unlisted.append(path)
            else:
                refused.append(f"{path} is not an earlier output of attntune.")
        if refused:
            more = f" So it is with {len(refused) - 5:,} more files." if len(refused) > 5 else ""
            raise InputError(
                f"{' '.join(refused[:5])}{more} Nothing was replaced. Move what you want to keep, "
                "or pass --force to overwrite it."
            )
        return unlisted


@contextmanager
def open_output(path: Path, force: bool) -> Iterator[TextIO]:
    """For a command that writes one text file."""
    if path.is_dir():  # such as ".", which has no name
        raise InputError(f"{path} is not a regular file. Choose another --out.")
    with Outputs(path.parent, force) as outputs, outputs.open(path.name) as file:
        yield file


def _entry(name: str, path: Path) -> str:
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}:{quote(os.fsencode(name))}"


def _back_up(path: Path) -> None:
    copies = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
    copy = next(copy for copy in copies if not os.path.lexists(copy))
    shutil.copy2(path, copy)
    logging.getLogger("attntune").warning(
        "There is no checksum to tell whether %s was edited, so it is kept as %s.", path, copy.name
    )
