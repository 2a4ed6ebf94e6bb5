"""Which fixture a problem gets."""

from typing import Any

from attntune.gpu.device import Device
from attntune.gpu.stream import Stream
from attntune.measure.backward_fixture import BackwardFixture
from attntune.measure.check_kernels import head_step_for
from attntune.measure.fixture import Fixture, ForwardFixture
from attntune.problem import Problem


def fixture_for(
    device: Device, problem: Problem, stream: Stream, *, sampled: bool = False
) -> Fixture[Any]:
    """If `sampled`, a large forward problem is compared with the reference in some heads only."""
    if problem.op == "backward":
        return BackwardFixture(device, problem, stream)
    return ForwardFixture(device, problem, stream, head_step_for(problem) if sampled else 1)
