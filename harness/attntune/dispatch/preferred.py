"""When an entry's preferred backend, a user's or a library, may run in place of our kernel.

Our kernels are tested on all sizes. These were checked on one problem, so they serve only that.
"""

import math

from attntune.backends import registry
from attntune.backends.libraries import LIBRARIES
from attntune.dispatch.schema import Preferred
from attntune.errors import InputError
from attntune.problem import Problem, Sizes, entry_sizes


def has_same_options(checked: Problem, other: Problem) -> bool:
    """Whether two problems of one model also agree in the options that their keys leave out."""
    same_scale = math.isclose(checked.softmax_scale, other.softmax_scale, rel_tol=1e-7)
    same_form = (checked.cached, checked.ragged) == (other.cached, other.ragged)
    return same_scale and same_form and checked.softcap == other.softcap


def has_same_sizes(checked: Problem, sizes: Sizes) -> bool:
    """Lengths that are on the GPU count by their size class, since the host knows no more."""
    return entry_sizes(checked.sizes, checked.cached) == entry_sizes(sizes, checked.cached)


def why_unavailable(preferred: Preferred) -> str | None:
    """Why this process cannot run it as it was checked. A library is imported to find out."""
    name = preferred.config.family
    try:
        if name in LIBRARIES:
            if (version := LIBRARIES[name].version()) != preferred.version:
                return f"{name} was tuned as {preferred.version}, and is {version}. Tune it again"
        elif (user := registry.user_backend(name)) is None:
            return f"{name} is not registered. Pass its file to attntune.register_backend()"
        elif user.source_hash != preferred.version:
            return f"the source of {name} has changed since it was checked. Tune it again"
    except InputError as error:
        return f"{name}: {str(error).removesuffix('.')}"
    return None
