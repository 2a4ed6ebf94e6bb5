"""Which workbench and entrants a problem gets."""

from collections.abc import Callable
from typing import Any, NamedTuple

from attntune.dispatch.table import DispatchTable
from attntune.gpu.device import Device
from attntune.gpu.stream import Stream
from attntune.measure.entrants import ApiEntrant, Entrant, Program, ProgramEntrant
from attntune.measure.gradient_bench import GradientBench
from attntune.measure.gradient_entrants import BackwardApiEntrant, BackwardProgramEntrant
from attntune.measure.peers.base import Way
from attntune.measure.peers.entrant import BackwardPeerEntrant, ForwardPeerEntrant
from attntune.measure.workbench import BaseBench, Workbench
from attntune.problem import Problem


class Kit(NamedTuple):
    """Each entrant takes this kit's own kind of workbench."""

    bench: Callable[[Device, Problem, Stream], BaseBench[Any]]
    program: Callable[[Any, Program], Entrant[Any]]
    api: Callable[[Any, DispatchTable], Entrant[Any]]
    peer: Callable[[Any, Way], Entrant[Any]]


_FORWARD = Kit(Workbench, ProgramEntrant, ApiEntrant, ForwardPeerEntrant)
_BACKWARD = Kit(GradientBench, BackwardProgramEntrant, BackwardApiEntrant, BackwardPeerEntrant)


def kit_for(problem: Problem) -> Kit:
    return _BACKWARD if problem.op == "backward" else _FORWARD
