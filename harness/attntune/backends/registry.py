"""The backends by name, and the questions that other layers ask about a config."""

import functools
from collections.abc import Collection, Container
from typing import Any, NamedTuple

from attntune.backends.backend import Backend
from attntune.backends.base import Config, KnobValue
from attntune.backends.cuda_kernel import CudaKernel, CudaPlan
from attntune.backends.families.backward_launch import BackwardLauncher
from attntune.backends.families.backward_mma import BackwardMma
from attntune.backends.families.backward_wgmma import BackwardWgmma
from attntune.backends.families.decode import Decode
from attntune.backends.families.estimates import log_estimate
from attntune.backends.families.family import Family, Recipe
from attntune.backends.families.launch import ForwardLauncher, Launcher, Scales
from attntune.backends.families.params import LaunchPlan
from attntune.backends.families.prefill_mma import PrefillMma
from attntune.backends.families.prefill_mma8 import PrefillMma8
from attntune.backends.families.prefill_wgmma import PrefillWgmma
from attntune.backends.families.prefill_wgmma8 import PrefillWgmma8
from attntune.backends.families.serving_mma import ServingMma
from attntune.backends.families.serving_wgmma import ServingWgmma
from attntune.backends.families.wide_wgmma import WideWgmma
from attntune.backends.libraries import LIBRARIES
from attntune.backends.user import UserBackend, is_offered, load_backends, place_of
from attntune.errors import BackendError, InputError, NoGpuError, suggestion
from attntune.gpu import archs
from attntune.gpu.device import GpuKind
from attntune.gpu.kernel import Kernel
from attntune.gpu.memory import Views
from attntune.gpu.sources import KernelSpec, KernelTree
from attntune.problem import Problem, Variant, size_class

# In order of preference: the first that suits a problem gives its default.
FAMILIES: dict[str, Family[Any]] = {
    family.name: family
    for family in (
        Decode(),
        PrefillWgmma(),
        ServingWgmma(),
        WideWgmma(),
        PrefillMma(),
        ServingMma(),
        PrefillWgmma8(),
        PrefillMma8(),
        BackwardWgmma(),
        BackwardMma(),
    )
}
ARCHS = tuple(arch for arch in archs.ARCHS if any(arch in f.archs for f in FAMILIES.values()))


ALL_LIBRARIES = "libraries"  # in a study's `families`
RESERVED = (*FAMILIES, *LIBRARIES, ALL_LIBRARIES)
_users: dict[str, UserBackend] = {}


def require_supported(gpu: GpuKind) -> None:
    if gpu.arch not in ARCHS:
        raise NoGpuError(
            f"attntune has no kernel for the {gpu.name} ({gpu.arch}). It runs on "
            f"{', '.join(ARCHS)}; without such a GPU, try `attntune tune --device replay`."
        )


def register(origin: str) -> list[Backend]:
    """Loads a user's backends, in place of any earlier ones of the same names."""
    loaded = load_backends(origin)
    for each in loaded:
        if (name := each.backend.name) in RESERVED:
            raise BackendError(f"{place_of(each.backend)}: the name {name!r} is taken. Rename it.")
    _users.update({each.backend.name: each for each in loaded})
    return [each.backend for each in loaded]


def user_backend(name: str) -> UserBackend | None:
    """One that has been registered or, failing that, one that an installed package offers."""
    if name not in _users and name not in RESERVED and is_offered(name):
        register(name)
    return _users.get(name)


def registered() -> list[UserBackend]:
    return list(_users.values())


def backend_named(name: str) -> Backend:
    if known := FAMILIES.get(name) or LIBRARIES.get(name):
        return known
    if user := user_backend(name):
        return user.backend
    names = (*FAMILIES, *_users, *LIBRARIES)
    raise InputError(f"There is no kernel family {name!r}. {suggestion(name, names)}")


def family_named(name: str) -> Family[Any]:
    if name not in FAMILIES:
        raise InputError(f"There is no kernel family {name!r}. {suggestion(name, FAMILIES)}")
    return FAMILIES[name]


def why_unsuited(family: Family[Any], variant: Variant) -> str | None:
    """For lookup and export, which work on variants. A variant has only the compiled features."""
    if reason := family.why_other_pass(variant.op == "backward"):
        return reason
    reason = family.why_not_for(variant)
    return f"{family.name} {reason}" if reason else family.why_unsupported(variant.features)


def families_for(problem: Problem) -> list[Family[Any]]:
    """Those of its precision and direction. Nothing else is worth a word in a message."""
    wanted = (problem.eight_bit, problem.op == "backward")
    return [family for family in FAMILIES.values() if (family.eight_bit, family.backward) == wanted]


def preferred_family(problem: Problem, arch: str) -> Family[Any]:
    reasons = []
    variant = problem.variant(arch)
    for family in sorted(families_for(problem), key=lambda each: not each.is_default_for(variant)):
        reason = why_unsuited(family, variant) or problem.why_too_large()
        reason = reason or family.why_unsupported(problem.features)
        if reason is None:
            return family
        reasons.append(reason)
    raise InputError(f"No kernel takes this problem: {'; '.join(reasons)}.")


def default_configs(
    variant: Variant, causal: bool, failed: Container[Config], features: Collection[str] = ()
) -> list[Config]:
    """The standard configs of the first family that has some which have not failed.

    Those of the first serving family join them, for the sizes that need their keys split.
    """
    found: list[Config] = []
    families = sorted(FAMILIES.values(), key=lambda each: not each.is_default_for(variant))
    for family in families:
        if why_unsuited(family, variant) or family.why_unsupported(features):
            continue
        if found and not (family.serves_any_mix and family.is_default_for(variant)):
            continue
        if configs := [c for c in family.standards(variant, causal) if c not in failed]:
            found += configs
            if family.serves_any_mix:
                break
    return found


def default_config(problem: Problem, arch: str) -> Config:
    """The standard config that lookup estimates to be the fastest, on the arch's usual GPU."""
    preferred_family(problem, arch)  # raises if no kernel takes it
    variant, key = problem.variant(arch), problem.key
    sized, sm_count = key.resized(size_class(key.sizes)), archs.ARCHS[arch].usual_sm_count
    return min(
        default_configs(variant, problem.causal, (), problem.features),
        key=lambda config: log_estimate(recipe(config, variant).plan.rule, sized, sm_count),
    )


def why_illegal(config: Config, variant: Variant) -> str | None:
    family = FAMILIES[config.family]
    return family.why_illegal(family.knobs_type(**config.knobs), variant)


def modernized(stored: Config, problem: Problem, arch: str) -> Config:
    """A stored config of any backend as it runs today. Raises if it cannot run the problem."""
    if stored.family not in FAMILIES:
        backend = backend_named(stored.family)
        kept = {name: value for name, value in stored.knobs.items() if name in backend.knob_values}
        if not (reason := backend.why_not_taken(problem, arch)):
            config = backend.complete(kept, problem, arch)
            if not (reason := backend.why_not_legal(config, problem, arch)):
                return config
        raise InputError(f"{reason}.")
    resolved = resolve(stored, problem.variant(arch), problem.causal)
    if isinstance(resolved, str):
        raise InputError(resolved)
    return resolved


@functools.lru_cache(maxsize=4096)
def _declared_knobs(stored: Config) -> dict[str, KnobValue]:
    family = FAMILIES[stored.family]
    kept = (name for name in family.knob_values if name in stored.knobs)
    return {name: family.parse_knob(name, stored.knobs[name]) for name in kept}


@functools.lru_cache(maxsize=8192)
def resolve(stored: Config, variant: Variant, causal: bool) -> Config | str:
    """A stored config as it runs today, or a sentence on why it cannot run the variant.

    Knobs added since it was stored take their defaults, and removed ones are dropped.
    """
    try:
        family, knobs = family_named(stored.family), _declared_knobs(stored)
    except InputError as error:
        return str(error)
    if reason := why_unsuited(family, variant):
        return f"{reason}."
    config = Config(family.name, family.standards(variant, causal)[0].knobs | knobs)
    return f"{reason}." if (reason := why_illegal(config, variant)) else config


@functools.lru_cache(maxsize=4096)
def recipe(config: Config, variant: Variant) -> Recipe:
    family = FAMILIES[config.family]
    knobs = family.knobs_type(**config.knobs)
    return Recipe(family.spec(knobs, variant), family.plan(knobs, variant))


def has_cubin(name: str) -> bool:
    return name in FAMILIES or bool((user := user_backend(name)) and user.tree)


class CubinRecipe(NamedTuple):
    """How to compile and launch a config of one of our families, or of a user's CUDA kernel."""

    tree: KernelTree
    spec: KernelSpec
    entry: str
    plan: LaunchPlan | CudaPlan
    why_over_limits: str | None = None


def cubin_recipe(
    config: Config, problem: Problem, arch: str, ours: KernelTree
) -> CubinRecipe | None:
    """None for a backend that builds a function. Raises BackendError for a user's mistake."""
    if config.family in FAMILIES:
        built = FAMILIES[config.family].built(config, problem, arch)
        return CubinRecipe(ours, built.spec, built.spec.entry, built.plan)
    user = user_backend(config.family)
    if not (user and user.tree and (file := user.backend.cuda_source)):
        return None
    kernel = user.backend.built(config, problem, arch)
    if not isinstance(kernel, CudaKernel):
        raise BackendError(f"{place_of(user.backend)}: build() must return an attntune.CudaKernel.")
    plan = CudaPlan.of(kernel, file)
    if mistake := plan.why_not_for(problem):
        raise BackendError(f"{place_of(user.backend)}: {mistake}.")
    spec = plan.spec(file, kernel.defines, arch)
    return CubinRecipe(user.tree, spec, plan.entry, plan, plan.why_over_limits(arch))


def launcher(
    kernel: Kernel, plan: LaunchPlan, problem: Problem, gpu: GpuKind, views: Views, scales: Scales
) -> Launcher:
    kind = BackwardLauncher if plan.passes else ForwardLauncher
    return kind(kernel, plan, problem, gpu, views, scales)


def summary(config: Config) -> str:
    """A few words. A switch added since a config was stored was off; other changes show in full."""
    if config.family in LIBRARIES:
        return LIBRARIES[config.family].label(config)
    if config.family not in FAMILIES:  # a user's, which need not be registered
        return f"{config.family} {config}".strip()
    family = FAMILIES[config.family]
    declared = family.knob_values
    knobs = {name: False for name, values in declared.items() if values[0] is False} | config.knobs
    if knobs.keys() != declared.keys():
        return str(config)
    return family.summary(family.knobs_type(**knobs))


def source_hashes(tree: KernelTree) -> dict[str, str]:
    """Of our families, and of the users' backends that are registered."""
    ours = {name: tree.hash_of(family.file) for name, family in FAMILIES.items()}
    return ours | {name: user.source_hash for name, user in _users.items()}
