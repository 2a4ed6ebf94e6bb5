"""Finding the run that a person means."""

from pathlib import Path

from attntune import paths
from attntune.errors import InputError, suggestion
from attntune.store.catalog import Catalog
from attntune.store.folder import RunFolder

_FROM_THE_END = {"latest": -1, "previous": -2}


def find_run(name: str, results: Path) -> RunFolder:
    """By its folder, by a part of its id that no other has, or as `latest` or `previous`.

    The previous run is the one before the latest in the same regime, and on the same kind of
    GPU if there is such a run.
    """
    path = Path(name).parent if Path(name).name == "run.json" else Path(name)
    for folder in (path, results / "runs" / name):
        if (folder / "run.json").is_file():
            return RunFolder(folder)

    own = Catalog(results, shipped=False).heads
    if name in _FROM_THE_END:
        done = [h for h in own if h.info.kind == "tune" and h.info.status == "complete"]
        alike = [h for h in done if h.info.regime == done[-1].info.regime]
        if len(alike) < -_FROM_THE_END[name]:
            regime = f" in the {alike[0].info.regime} regime" if alike != done else ""
            raise InputError(
                f"There is no {name} run: {results} holds {len(alike)} finished{regime}. "
                "Check --results."
            )
        same_gpu = [head for head in alike if head.gpu == alike[-1].gpu]
        return RunFolder((same_gpu if len(same_gpu) > 1 else alike)[_FROM_THE_END[name]].folder)

    shipped = Catalog(paths.REFERENCE, shipped=False).heads
    for heads in (own, shipped):
        matches = [head for head in heads if name in head.info.id]
        if len(matches) == 1:
            return RunFolder(matches[0].folder)
        if matches:
            newest = ", ".join(head.info.id for head in matches[-3:])
            raise InputError(f"{len(matches)} runs match {name!r}, such as {newest}. Name one.")
    ids = [head.info.id for head in reversed(own or shipped)]
    raise InputError(f"{results} has no run {name!r}. {suggestion(name, [*_FROM_THE_END, *ids])}")
