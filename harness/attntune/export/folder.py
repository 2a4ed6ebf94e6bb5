"""`attntune export --format cpp` writes a folder that runs with only the NVIDIA driver.

```
deploy/
  dispatch.json          the table
  dispatch.schema.json   its JSON Schema
  manifest.json          the kernels, how to launch them, and a checksum of every file
  cubins/                the compiled kernels
  attntune/              the C++17 launcher, as headers; include attntune/attntune.hpp
  example.cpp            a program that uses the launcher
```

The folder has each entry's cubin. It also has *fallbacks*, which are the standard configs for each
tuned type, head dim and set of features, as dense, ragged and paged prefill and as decode. Its page
sizes are those that were tuned, or else 16. Lookup chooses among these kernels alone. With
`--max-kernels`, there is only one fallback for each kind of call. Kernels for 8-bit products,
dropout and the backward pass run only from Python.

A folder is checked as a whole when it is loaded, and is refused if a file is missing or changed. If
an upgrade of attntune has outdated its cubins, its table is still used, with a warning, and the
kernels are compiled. A strict table raises instead. To renew the cubins, run
`attntune export --format cpp --table deploy/dispatch.json --out deploy/`.
"""

import hashlib
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attntune
from attntune import paths
from attntune.backends import registry
from attntune.backends.families.helpers import helper_specs
from attntune.backends.families.params import params_layout
from attntune.dispatch import manifest
from attntune.dispatch.manifest import Manifest
from attntune.dispatch.schema import TableFile
from attntune.errors import NoGpuError
from attntune.export import headers
from attntune.export.outputs import Outputs
from attntune.export.routes import plan_kernels
from attntune.export.table_text import deployed_files
from attntune.files import read_bytes
from attntune.gpu import cache, nvrtc
from attntune.gpu.sources import KernelSpec, shipped_tree
from attntune.gpu.toolchain import why_not_compiled_for
from attntune.measure.compiler import compile_jobs

_log = logging.getLogger("attntune")


def _earlier_files(out: Path) -> dict[str, str]:
    """The SHA-256 of each file of the export that is in `out`, if its manifest is unchanged."""
    try:
        data = read_bytes(out / manifest.FILE)
        earlier = manifest.ManifestHeader.model_validate_json(data)
    except ValueError:
        return {}
    if earlier.own_sha256 != manifest.checksum(json.loads(data)):
        return {}
    return earlier.sha256 | {manifest.FILE: hashlib.sha256(data).hexdigest()}


def _compiled(specs: dict[str, KernelSpec]) -> dict[str, bytes]:
    with ThreadPoolExecutor(compile_jobs()) as threads:
        builds = threads.map(lambda spec: cache.build(shipped_tree(), spec), specs.values())
        built = dict(zip(specs, builds, strict=True))
    for name, build in built.items():
        if reason := build.why_rejected():
            _log.warning("Warning: with NVRTC %s, %s is slow: %s.", nvrtc.version(), name, reason)
    return {name: build.cubin for name, build in built.items()}


def write_folder(
    table: TableFile, source: Path, out: Path, *, all_fallbacks: bool, force: bool = False
) -> int:
    """Returns the number of cubins. Files that people have added to an earlier export stay."""
    earlier = _earlier_files(out)
    outputs = Outputs(out, force, known=earlier)
    parts = []
    specs: dict[str, KernelSpec] = {}
    for part in table.gpus:
        if reason := why_not_compiled_for(part.gpu.arch):
            raise NoGpuError(reason)
        planned, own = plan_kernels(part, source, all_fallbacks=all_fallbacks)
        parts.append(planned)
        specs |= own | {
            manifest.cubin_name(shipped_tree(), s): s for s in helper_specs(part.gpu.arch)
        }
    cubins = _compiled(specs)
    exported = Manifest(
        attntune=attntune.__version__,
        nvrtc=nvrtc.version(),
        params_layout=params_layout(),
        source_hashes=registry.source_hashes(shipped_tree()),
        sha256={},
        gpus=parts,
    )

    texts = {
        p.relative_to(paths.CPP).as_posix(): p.read_text("utf-8") for p in paths.CPP.rglob("*.?pp")
    }
    texts |= deployed_files(table, paths.table_in(out).name) | {
        "attntune/constants.hpp": headers.constants_header(),
        "attntune/params.hpp": headers.params_header(),
        "attntune/table.hpp": headers.table_header(exported, table, cubins),
    }
    files = dict(sorted((cubins | {name: text.encode() for name, text in texts.items()}).items()))
    contents = exported.model_dump(mode="json")
    contents["sha256"] = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    contents["own_sha256"] = manifest.checksum(contents)
    # Last, so that a reader who sees the new manifest finds all of its files.
    files[manifest.FILE] = json.dumps(contents, indent=1).encode() + b"\n"

    with outputs:
        for name, data in files.items():
            outputs.write(name, data)
        for name in earlier:
            outputs.remove_unless_written(name)
    return len(cubins)
