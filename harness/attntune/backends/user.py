"""Loading a user's backend from a Python file, or from an installed package's entry point."""

import functools
import hashlib
import importlib.metadata
import inspect
import math
import modulefinder
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from attntune.backends.backend import Backend
from attntune.backends.base import spell
from attntune.backends.blame import blaming
from attntune.errors import BackendError, InputError, suggestion
from attntune.gpu.sources import KernelTree, UserTree
from attntune.problem import FEATURES

ENTRY_POINT_GROUP = "attntune.backends"
MAX_CONFIGS = 200_000


@dataclass(frozen=True)
class UserBackend:
    """A backend with its sources, as they were when it was loaded."""

    backend: Backend
    origin: str  # an absolute path or an entry point's name, from which another process loads it
    tree: KernelTree | None  # if it is in CUDA
    source_hash: str


def origin_of(given: str, folder: Path) -> str:
    """A path counts from `folder`. Anything that does not end in .py names an entry point."""
    if not given.lower().endswith(".py"):
        return given
    return str((folder / Path(given.replace("\\", "/")).expanduser()).resolve())


@functools.cache
def is_offered(name: str) -> bool:
    return name in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP).names


def load_backends(origin: str) -> list[UserBackend]:
    """Runs the user's code. A file may define several backends."""
    classes = _classes_in(Path(origin)) if origin.lower().endswith(".py") else [_offered(origin)]
    return [_instantiate(each, origin) for each in classes]


def _imported_beside(file: Path) -> dict[str, Path]:
    """The modules of its own folder that a file imports, directly or not. Nothing is run."""
    finder = modulefinder.ModuleFinder(path=[str(file.parent)])
    with blaming([file]):
        finder.run_script(str(file))
    found = {name: getattr(module, "__file__", None) for name, module in finder.modules.items()}
    return {name: Path(path) for name, path in found.items() if path and name != "__main__"}


def _classes_in(file: Path) -> list[type[Backend]]:
    if not file.is_file():
        nearby = sorted(path.name for path in file.parent.glob("*.py"))
        raise InputError(f"There is no file {file}. {suggestion(file.name, nearby) * bool(nearby)}")
    beside = _imported_beside(file)
    for name in beside:  # they may have been edited, or be another folder's
        sys.modules.pop(name, None)
    module = ModuleType(f"attntune_backend_{hashlib.sha256(bytes(file)).hexdigest()[:12]}")
    module.__file__, sys.modules[module.__name__] = str(file), module
    if beside and str(file.parent) in sys.path:
        sys.path.remove(str(file.parent))
    sys.path[:0] = [str(file.parent)] * bool(beside)  # it stays, for imports inside functions
    with blaming([file, *beside.values()]):
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    defined = [
        value
        for value in dict.fromkeys(filter(inspect.isclass, vars(module).values()))
        if issubclass(value, Backend) and value.__module__ == module.__name__
    ]
    if not defined:
        raise BackendError(f"{file} defines no subclass of attntune.Backend.")
    return [each for each in defined if "name" in vars(each)] or defined[-1:]


def _offered(name: str) -> type[Backend]:
    points = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    if name not in points.names:
        raise InputError(
            f"{name!r} is no .py file, and no installed package offers a backend of that name. "
            f"{suggestion(name, sorted(points.names)) * bool(points)}".strip()
        )
    point = points[name]
    files = [Path(str(file.locate())) for file in (point.dist and point.dist.files) or ()]
    with blaming([Path(point.module), *files]):
        offered = point.load()
    if not (inspect.isclass(offered) and issubclass(offered, Backend)):
        raise BackendError(f"The entry point {name} = {point.value} is no attntune.Backend class.")
    if getattr(offered, "name", None) != name:
        raise BackendError(f"The entry point {name} = {point.value} needs name = {name!r}.")
    return offered


def _python_sources(file: Path) -> list[Path]:
    if (file.parent / "__init__.py").exists():
        return [file, *sorted(set(file.parent.rglob("*.py")) - {file})]
    return [file, *sorted(_imported_beside(file).values())]


def _instantiate(kind: type[Backend], origin: str) -> UserBackend:
    file = Path(inspect.getfile(kind))
    files = _python_sources(file)
    with blaming(files):
        backend = kind()
        backend._files = tuple(files)
        mistake = next(_mistakes(backend, file), None)
    if mistake:
        raise BackendError(f"{place_of(backend)}: {mistake}")
    digest, tree = hashlib.sha256(), None
    for path in files:
        digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    if backend.cuda_source:
        tree = UserTree(file.parent, backend.cuda_source)
        digest.update(tree.hash_of(backend.cuda_source).encode())
    return UserBackend(backend, origin, tree, digest.hexdigest()[:16])


def place_of(backend: Backend) -> str:
    """The file and line of its class."""
    return f"{backend._files[0]}:{inspect.getsourcelines(type(backend))[1]}"


def _mistakes(backend: Backend, file: Path) -> Iterator[str]:
    name = getattr(backend, "name", None)
    if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
        yield 'the class needs a name of letters, digits and _, such as name = "my_kernel".'
    if isinstance(backend.features, str):
        yield f"features must be a list, such as [{backend.features!r}]."
    for feature in backend.features:
        if feature not in FEATURES:
            yield f"there is no feature {feature!r}. {suggestion(feature, FEATURES)}"
        elif feature in ("mask", "bias"):
            yield f"a backend of your own cannot take a {feature}. Leave it out of features."
    for knob, values in backend.knobs.items():
        if not str(knob).isidentifier() or knob == "family":
            yield f"{knob!r} cannot be the name of a knob."
        listed = list(values) if isinstance(values, list | tuple | range) else []
        if {type(value) for value in listed} not in ({int}, {bool}, {str}):
            yield f"the knob {knob} needs a list of whole numbers, of booleans or of strings."
        if len({spell(value).lower() for value in listed}) < len(listed):
            yield f"the knob {knob} lists a value twice."
    if (count := math.prod(map(len, backend.knobs.values()))) > MAX_CONFIGS:
        yield f"the knobs multiply out to {count:,} configs, and the limit is {MAX_CONFIGS:,}."
    if backend.cuda_source and not (file.parent / backend.cuda_source).is_file():
        yield f"there is no cuda_source {file.parent / backend.cuda_source}."
