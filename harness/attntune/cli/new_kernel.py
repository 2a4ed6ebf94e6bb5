"""`attntune new-kernel`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from attntune import paths
from attntune.backends import registry
from attntune.cli.output import show
from attntune.errors import InputError, suggestion

_LANGUAGES = ("cuda", "triton")
_PLACEHOLDER = "my_kernel"
_IMPORTED = ("attntune", "triton")  # a file of such a name would import itself


def new_kernel(
    name: Annotated[
        Path, typer.Argument(metavar="NAME", help="The folder, and the kernel's name.")
    ],
    language: Annotated[
        str, typer.Option(metavar="cuda|triton", help="The language of the kernel.")
    ] = "cuda",
) -> None:
    """Write a small, working kernel and its study into a new folder, for you to edit and tune."""
    if (language := language.lower()) not in _LANGUAGES:
        raise InputError(f"There is no --language {language!r}. {suggestion(language, _LANGUAGES)}")
    folder, kernel = name, name.resolve().name.replace("-", "_").replace(" ", "_")
    if not (kernel.isidentifier() and kernel.isascii()):
        raise InputError(
            f"{kernel!r} cannot name a kernel. Use letters, digits and _, a letter first."
        )
    if kernel in (*registry.RESERVED, *_IMPORTED):
        raise InputError(f"The name {kernel!r} is taken. Choose another.")
    sources = [path for path in sorted((paths.EXAMPLES / language).iterdir()) if path.is_file()]
    files = {folder / path.name.replace(_PLACEHOLDER, kernel): path for path in sources}
    if existing := next(filter(Path.exists, files), None):
        raise InputError(f"{existing} exists. Choose another name, or move it away.")
    folder.mkdir(parents=True, exist_ok=True)
    for target, source in files.items():
        target.write_text(source.read_text("utf-8").replace(_PLACEHOLDER, kernel), "utf-8")
        show(f"Wrote {target}")
    study = shlex.quote(str(folder / "study.toml"))
    show(f"Without a GPU: attntune check {study} --compile sm_90")
    show(f"On one: attntune tune {study}")
