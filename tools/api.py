"""The public Python names."""

import inspect
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attntune
from attntune.problem import FEATURES
from attntune.workloads.schema import PROBLEM_KEYS
from tools.markdown import code, docstring, table

# In the order of the page, each with its public methods.
NAMES = {
    "attention": (),
    "paged_attention": (),
    "BlockMask": ("from_dense", "from_rule"),
    "merge_states": (),
    "attention_probs": (),
    "DispatchTable": ("load", "warm_up"),
    "tune": (),
    "load_results": (),
    "scaled_dot_product_attention": (),
    "register_sdpa": (),
    "register_transformers": (),
    "register_backend": (),
    "Backend": ("why_refused", "why_infeasible", "build"),
    "CudaKernel": (),
}
MODULES = ("flash_attn", "flash_attn_interface")


def _signature(name: str, function: Callable[..., Any]) -> str:
    """Without annotations, which are mostly `Any`, since a tensor may come from any library."""
    parameters = [
        p.replace(
            annotation=p.empty, default=str(p.default) if isinstance(p.default, Path) else p.default
        )
        for p in inspect.signature(function).parameters.values()
    ]
    text = f"{name}{inspect.Signature(parameters)}".replace("'", '"')
    lines = textwrap.wrap(text, 96, subsequent_indent="    ")
    return "```python\n" + "\n".join(lines) + "\n```"


def _member(owner: Any, name: str, prefix: str) -> Iterator[str]:
    member = getattr(owner, name)
    yield f"### {prefix}.{name}"
    yield _signature(name, member)
    yield docstring(member, level=4)


def _features() -> Iterator[str]:
    yield "### Features"
    keyed = [n for n in FEATURES if n in PROBLEM_KEYS and n != "mask" and "bias" not in n]
    yield "A backend can list these features. Each is on where the study key of that name sets it:"
    yield textwrap.fill(f"{code(*keyed)}.", 100)
    yield "It can list these too, which follow from other keys:"
    yield table(
        ("Feature", "The problem has"),
        ((code(name), f.title) for name, f in FEATURES.items() if name not in PROBLEM_KEYS),
    )


def page() -> Iterator[str]:
    yield "# Python API"
    yield (
        "The names on this page are public and stay compatible. Everything else in the package is\n"
        "private. `help(attntune.NAME)` prints the same text as a name's section. The\n"
        "[commands](commands.md) page has the environment variables and the size limits."
    )
    yield ", ".join(f"[`{name}`](#{name.lower()})" for name in (*NAMES, *MODULES))
    for name, methods in NAMES.items():
        public = getattr(attntune, name)
        yield f"## {name}"
        if not methods:
            yield _signature(f"attntune.{name}", public)
        yield docstring(public)
        for method in methods:
            yield from _member(public, method, name)
        if public is attntune.Backend:
            yield from _features()
    for name in MODULES:
        module = getattr(attntune, name)
        yield f"## {name}"
        yield docstring(module)
        for function in module.__all__:
            yield from _member(module, function, name)
