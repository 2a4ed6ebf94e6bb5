"""What a call works out once, and later calls find again. There are three levels.

| Level          | Is shared by calls with the same | And holds                                 |
|----------------|----------------------------------|-------------------------------------------|
| `Signature`    | options, tensor names and types  | the result of validation                  |
| `Plan`         | heads, dims and size class       | the table's choice of kernel, loaded      |
| `PreparedCall` | shapes and strides               | the kernel's parameters but for addresses |

A new length thus costs only the last, which a plan's templates give in microseconds. Plans and
prepared calls belong to their table, and are freed with it.
"""

import warnings
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, TypeVar

from attntune.backends import registry
from attntune.backends.families.launch import Launch, Launcher
from attntune.dispatch.loading import load_kernel
from attntune.dispatch.preferred import has_same_sizes
from attntune.dispatch.table import (
    DispatchTable,
    all_preferred,
    choose,
    load_variant,
    may_compile,
    size_class_in,
    warn_of_other_gpus,
)
from attntune.errors import InputError
from attntune.gpu.counters import counter_pool
from attntune.gpu.device import open_device
from attntune.gpu.memory import Layout, View, Views, byte_span, dense_strides
from attntune.problem import Problem, Sizes
from attntune.runtime.arrays import Library
from attntune.runtime.call import HINTS, OPTIONS, Call, checked
from attntune.runtime.preferred import CallForm, PreferredCall, preferred_call
from attntune.runtime.signature import Shape, Signature
from attntune.runtime.staging import Staged, unusable
from attntune.runtime.templates import Templates
from attntune.runtime.views import require_writable
from attntune.workloads.recording import active_recorder

MAX_PLANS = 1024  # and as many signatures
# Few, so that a new one takes the memory of an old one. Fresh pages would cost more than the rest.
MAX_CALLS = 128
_CALLERS_FRAME = 7

# The tensors' names and layouts, the results' names, and the call's hints and options.
CallKey = tuple[tuple[str, ...], tuple[Layout, ...], tuple[str, ...], tuple[Any, ...]]
Value = TypeVar("Value")
_signatures: OrderedDict[object, Signature] = OrderedDict()


def remember(cache: OrderedDict[Any, Value], key: object, value: Value, limit: int) -> Value:
    if len(cache) >= limit:
        cache.popitem(last=False)
    cache[key] = value
    return value


class Plan:
    def __init__(self, signature: Signature, problem: Problem, table: DispatchTable) -> None:
        self.signature, self.problem = signature, problem
        self.device = device = open_device(signature.device)
        registry.require_supported(device.kind)
        warn_of_other_gpus(table, device.kind)
        load_variant(table, problem, device)
        self.choice, self.may_compile = choose(table, problem, device.kind), may_compile(table)
        for note in self.choice.unusable:
            warnings.warn(note, stacklevel=_CALLERS_FRAME)
        self._kernel, self._launch_plan = load_kernel(
            device, self.choice, problem.variant(device.kind.arch), may_compile=self.may_compile
        )
        self.alignment_bytes = self._launch_plan.alignment_bytes
        self.counters, self.recorder = counter_pool(device), active_recorder()
        self.preferred = all_preferred(table, problem, device.kind)
        self._launcher: Launcher | None = None
        self.templates: Templates | None = None

    def prepare(self, sizes: Sizes, views: Views, strides: Sequence[Shape]) -> Launch:
        if self._launcher is None:
            gpu, signature = self.device.kind, self.signature
            self._launcher = launcher = registry.launcher(
                self._kernel, self._launch_plan, self.problem, gpu, views, signature.scales
            )
            self.templates = Templates(signature, strides, launcher.freedom(), self.alignment_bytes)
        return self._launcher.prepare(self.problem.resized(sizes), views)


class PreparedCall:
    __slots__ = (
        "_count", "_fields", "_launch", "_shapes", "_sizes", "_spans", "_strides",
        "_with_copies", "made", "plan", "signature",
    )  # fmt: skip

    def __init__(
        self,
        signature: Signature,
        shapes: tuple[Shape, ...],
        strides: tuple[Shape, ...],
        call: Call,
        table: DispatchTable,
    ) -> None:
        sizes, self._fields, fixed, self.made = signature.measure(shapes, call)
        self.signature, self._shapes, self._strides = signature, shapes, strides
        self._spans = self._spans_of_results() if signature.given_results else None
        self.plan: Plan | None = None  # stays so if there is nothing to compute
        if sizes is None:
            return
        key = (signature, fixed, size_class_in(table, sizes, signature.keys_are_hinted(sizes)))
        self.plan = plan = table._plans.get(key) or remember(
            table._plans, key, Plan(signature, signature.problem(sizes, fixed), table), MAX_PLANS
        )
        self._sizes = sizes
        self._count = plan.recorder and plan.recorder.counter(plan.problem.resized(sizes))
        self._with_copies: tuple[list[str], Launch] | None = None  # and the copies' names
        # For tensors that all are usable in place.
        self._launch = plan.templates and plan.templates.launch_for(self._fields, strides)

    def _spans_of_results(self) -> list[tuple[int, int, int]]:
        """Checks those that were given. Gives the bytes of a given out, and then of q, k and v."""
        signature = self.signature

        def view(index: int) -> View:
            return View(0, self._shapes[index], self._strides[index], signature.dtype_at(index), 0)

        for name, index in signature.given_results:
            require_writable(name, view(index))
        return [(index, *byte_span(view(index))) for index in signature.may_alias]

    def views(self, addresses: Sequence[int]) -> Views:
        strides = (*self._strides, *map(dense_strides, self.made))
        return self.signature.views((*self._shapes, *self.made), strides, addresses)

    def run(self, library: Library, addresses: Sequence[int], stream: int, seed: int) -> None:
        """`addresses` are those of the given tensors, and then those of the made ones."""
        plan = self.plan
        assert plan is not None
        if not plan.device.is_current():
            with plan.device.current():
                return self.run(library, addresses, stream, seed)
        if plan.problem.latent:
            self._require_shared_cache(addresses)
        if self._count:
            self._count()
        low_bits = 0
        for index in self.signature.operands:
            low_bits |= addresses[index]
        aliased = self._out_overlaps_input(self._spans, addresses) if self._spans else False
        launch, staged = self._launch, None
        if launch is None or aliased or low_bits % plan.alignment_bytes or 0 in addresses:
            views = self.views(addresses)
            if copied := unusable(views, plan.alignment_bytes) + ["out"] * aliased:
                results, compiling = self.signature.results, plan.may_compile
                staged = Staged(plan.device, library, views, copied, results, stream, compiling)
                views, addresses = staged.views, [view.address for view in staged.views.values()]
            known = self._with_copies
            launch = (
                known[1]
                if known and known[0] == copied
                else plan.prepare(self._sizes, views, self._strides)
            )
            if staged:  # as in every call with a bias whose rows are not aligned
                self._with_copies = (copied, launch)
            if plan.templates and not staged:
                self._launch = launch
                plan.templates.add(launch, self._fields, self._strides, views)

        counters = workspace = 0
        size = launch.workspace_bytes
        if launch.counters:
            # Between a call's kernels, another thread's call could use the stream's workspace.
            shared = size if size and len(launch.kernels) == 1 else 0
            counters, workspace = plan.counters.for_launch(stream, launch.counters, shared)
        if size and not workspace:
            owner, workspace = library.borrow(size, self.signature.device, stream)
            try:
                launch.run(addresses, counters, workspace, stream, seed)
            finally:
                library.give_back(owner)
        else:
            launch.run(addresses, counters, workspace, stream, seed)
        if staged:
            staged.copy_back()
        return None

    def _require_shared_cache(self, addresses: Sequence[int]) -> None:
        k, v = self.signature.caches
        shape, strides = self._shapes[k], self._strides
        if 0 in shape or (addresses[k] == addresses[v] and strides[k] == strides[v]):
            return
        axes = zip(shape, strides[k], strides[v], strict=True)
        if addresses[k] != addresses[v] or any(n > 1 and a != b for n, a, b in axes):
            dim = self._shapes[v][-1]
            raise InputError(
                f"Head dims of {shape[-1]} and {dim} are for latent attention, where the values "
                f"are the first columns of the keys. Pass v_cache=k_cache[..., :{dim}]."
            )

    def for_other_backend(self, library: Library, call: Call) -> PreferredCall | None:
        """If the table prefers a user's backend or a library, and that takes calls like this."""
        plan, signature, spans = self.plan, self.signature, self._spans
        assert plan is not None
        listed = [each for each in plan.preferred if has_same_sizes(each.problem, self._sizes)]
        scaled = any(scale != 1 for scale in signature.scales.values())
        if not listed or scaled or plan.problem.latent or call.dropout or call.kv_layout == "HND":
            return None
        problem = listed[0].problem
        # max_seqlen is only a hint, so where lengths are on the GPU, the tensors bound them.
        if problem.ragged or problem.cached:
            batch, _, _, rows, keys, _ = self._fields
            problem = plan.problem.resized((batch, rows, keys, self._sizes[3]))
        form = CallForm(
            problem,
            plan.device,
            self.views([0] * len(signature.names)),
            library.can_call(call.tensors),
            call.heads_first,
            tuple(signature.results),
            list(zip(self.made, signature.made_dtypes, strict=True)),
            lambda addresses: self._out_overlaps_input(spans, addresses) if spans else False,
            self._count,
        )
        return preferred_call(listed, form)

    @staticmethod
    def _out_overlaps_input(spans: list[tuple[int, int, int]], addresses: Sequence[int]) -> bool:
        (out, low, high), *inputs = spans
        low, high = addresses[out] + low, addresses[out] + high
        for index, start, end in inputs:
            if addresses[index] + start < high and low < addresses[index] + end:
                return True
        return False


def prepare(
    library: Library, call: Call, key: CallKey, table: DispatchTable, stream: int | None
) -> tuple[PreparedCall, PreferredCall | None]:
    """For a call that was not found as it was passed. Only checked values become keys.

    Calls that another backend may take are kept apart, so that ours never ask about one.
    """
    if table._preferred_calls:
        try:
            both: tuple[PreparedCall, PreferredCall] = table._preferred_calls[key]
            return both
        except (KeyError, TypeError):
            pass
    names, layouts, results, _ = key
    shapes, strides, dtypes, devices = zip(*layouts, strict=False)
    tensors = (names, results, dtypes, devices, *map(len, shapes))
    try:
        signature = _signatures.get((tensors, call[OPTIONS:]))
    except TypeError:  # such as a window that is a list
        signature = None
    max_q, max_k = call.max_seqlen_q, call.max_seqlen_k
    plain = (max_q is None or (type(max_q) is int and max_q >= 0)) and (
        max_k is None or (type(max_k) is int and max_k >= 0)
    )
    if signature is None or not plain:
        call = checked(call)
        known: PreparedCall | None = table._calls.get(key := (*key[:3], call[HINTS:]))
        if known:
            return known, None
        if key in table._preferred_calls:
            return prepare(library, call, key, table, stream)
        if (signature := _signatures.get((tensors, call[OPTIONS:]))) is None:
            signature = Signature(call, library.views(call.tensors, stream).views, results)
            remember(_signatures, (tensors, call[OPTIONS:]), signature, MAX_PLANS)
    prepared = PreparedCall(signature, shapes, strides, call, table)
    plan = prepared.plan
    if plan and plan.preferred and (other := prepared.for_other_backend(library, call)):
        remember(table._preferred_calls, key, (prepared, other), MAX_PLANS)
        return prepared, other
    remember(table._calls, key, prepared, MAX_CALLS)
    return prepared, None
