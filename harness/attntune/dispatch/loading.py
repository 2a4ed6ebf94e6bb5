"""From lookup's options to kernels on the GPU."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from attntune.backends import registry
from attntune.backends.families.helpers import HELPER_THREADS, helper_specs
from attntune.backends.families.params import LaunchPlan
from attntune.dispatch.lookup import Candidates, Choice, Option
from attntune.gpu import loader
from attntune.gpu.counters import counter_pool
from attntune.gpu.device import Device
from attntune.gpu.kernel import Kernel
from attntune.gpu.sources import KernelSpec
from attntune.gpu.toolchain import require_compatible, require_driver_for
from attntune.problem import Variant

_MAX_COMPILES = 16


def load_kernel(
    device: Device, chosen: Choice | Option, variant: Variant | None, *, may_compile: bool = True
) -> tuple[Kernel, LaunchPlan]:
    """A prebuilt kernel needs no variant."""
    if chosen.prebuilt:
        require_driver_for(chosen.prebuilt.nvrtc)
        cubin, plan = chosen.prebuilt.cubin, chosen.prebuilt.plan
    else:
        assert variant is not None
        require_compatible(variant.arch)
        recipe = registry.recipe(chosen.config, variant)
        cubin, plan = loader.cubin_of(recipe.spec, may_compile=may_compile), recipe.plan
    sizes = (plan.threads, plan.smem_bytes, plan.dependent_launch)
    return loader.loaded_cubin(device, cubin, chosen.config.family, *sizes), plan


def _compile_side_by_side(specs: Iterable[KernelSpec], arch: str) -> None:
    if missing := [spec for spec in dict.fromkeys(specs) if spec not in loader.cubins]:
        require_compatible(arch)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_COMPILES)) as threads:
            list(threads.map(loader.cubin_of, missing))


def without_slow_kernels(candidates: Candidates, variant: Variant) -> Candidates:
    """Compiles them all. A config may spill on another variant or NVRTC than it was tuned with.

    It stays only if nothing could take its place: under a cap, or if all defaults are as slow.
    """
    compiled = (option for option in candidates.options if not option.prebuilt)
    specs = {option.config: registry.recipe(option.config, variant).spec for option in compiled}
    _compile_side_by_side(specs.values(), variant.arch)
    slow = {config for config, spec in specs.items() if spec in loader.slow}
    return replace(
        candidates,
        neighbours=[
            each._replace(option=None)
            if each.option and each.option.config in slow and not each.has_cap
            else each
            for each in candidates.neighbours
        ],
        defaults=[each for each in candidates.defaults if each.config not in slow]
        or candidates.defaults,
    )


def load_kernels(device: Device, options: Sequence[tuple[Option, Variant | None]]) -> None:
    to_compile = ((each, variant) for each, variant in options if variant and not each.prebuilt)
    specs = (registry.recipe(each.config, variant).spec for each, variant in to_compile)
    _compile_side_by_side(specs, device.kind.arch)
    for option, variant in options:
        load_kernel(device, option, variant)


def load_helpers(device: Device, *, compiling: bool) -> None:
    """The kernels that need no tuning, and the first counters."""
    helpers = helper_specs(device.kind.arch)
    if compiling:
        _compile_side_by_side(helpers, device.kind.arch)
    for spec in loader.cubins.keys() & helpers:  # a folder from another release may lack them
        loader.loaded_kernel(device, spec, HELPER_THREADS)
    counter_pool(device).reserve()
