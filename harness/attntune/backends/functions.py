"""What a backend builds if it has no cubin: a function of PyTorch's tensors."""

import inspect
from collections.abc import Callable
from typing import Any

from attntune.problem import FEATURES, Problem

Function = Callable[..., Any]


def inputs_of(problem: Problem) -> tuple[str, ...]:
    """The names of the tensors that a user's backend or a library is given, and only reads."""
    p = problem
    present = {
        **dict.fromkeys(("out", "lse", "d_out"), p.op == "backward"),
        "cu_seqlens_q": p.ragged,
        "cu_seqlens_k": p.ragged and not p.cached,
        "kv_lens": p.cached,
        "page_table": p.page_size is not None,
        **{f.tensor.name: f.is_on(p) for f in FEATURES.values() if f.tensor},
    }
    return ("q", "k", "v", *(name for name, there in present.items() if there))


def results_of(problem: Problem) -> tuple[str, ...]:
    """All that a call can ask for, in the order in which a function returns them."""
    if problem.op != "backward":
        return ("out", "lse")
    return ("dq", "dk", "dv", *["d_sinks"] * problem.sinks, *["d_bias"] * problem.bias_grad)


def written_by(function: Function, problem: Problem) -> tuple[str, ...]:
    """The results that it has parameters for. If there are none, it returns its results."""
    if not callable(function):
        raise TypeError(
            f"build() returned a {type(function).__name__}. Return a function, or set cuda_source "
            "and return an attntune.CudaKernel"
        )
    parameters = inspect.signature(function).parameters
    return tuple(name for name in results_of(problem) if name in parameters)


def by_name(returned: Any, problem: Problem) -> dict[str, Any]:
    values = returned if isinstance(returned, tuple | list) else (returned,)
    if not values or not hasattr(values[0], "shape"):
        wanted = results_of(problem)[0]
        raise TypeError(f"the function returned no tensor, and has no parameter named {wanted}")
    return dict(zip(results_of(problem), values, strict=False))
