"""Compares a kernel's time in a sustained race with its time when it runs alone for two seconds.

Its rival reads zeros and so draws far less power. If a race left too little untimed work after a
change of contender, the kernel would seem faster there than alone. Nothing else may use the GPU.
"""

import argparse
import itertools
import math
import statistics
import sys
import time

from attntune.dispatch.table import shipped_table
from attntune.errors import AttntuneError
from attntune.gpu.device import Device, open_device
from attntune.gpu.nvml import Monitor
from attntune.gpu.stream import Event, Stream
from attntune.measure.candidates import ApiCandidate
from attntune.measure.fixture import ForwardFixture
from attntune.measure.timer import CONFIRM, Timer, confirming
from attntune.problem import Problem
from attntune.workloads.study import load_study

LIMIT = 0.02
SPANS, SPAN_US = 10, 200_000


def time_alone_us(ours: ApiCandidate, launches: int, expected_us: float, stream: Stream) -> float:
    replay, replays = ours.capture(launches), math.ceil(SPAN_US / (launches * expected_us))
    marks = [Event() for _ in range(SPANS + 1)]
    for mark in marks:
        for _ in range(replays):
            replay()
        mark.record(stream.handle)
    stream.synchronize()
    spans_us = (end.microseconds_since(start) for start, end in itertools.pairwise(marks))
    return statistics.median(spans_us) / (launches * replays)


def compare(device: Device, problem: Problem) -> None:
    stream = Stream()
    gaussian, zeros = (ForwardFixture(device, problem, stream) for _ in range(2))
    for array in zeros.copies[0][:3]:
        array.buffer.fill(0, stream.handle)
    ours, rival = (ApiCandidate(fixture, shipped_table()) for fixture in (gaussian, zeros))
    if complaint := ours.check().complaint:
        sys.exit(f"The kernel is wrong: {complaint}")
    rival.run(zeros.copies[0])
    timer, copies = Timer(stream, Monitor(device.uuid)), len(gaussian.copies)
    race = timer.race([ours.capture, rival.capture], copies, confirming("sustained"))
    raced_us = race.timings[0].time_us
    alone_us = time_alone_us(ours, 4 * copies, raced_us, stream)
    time.sleep(1)
    burst_us = timer.race([ours.capture], copies, CONFIRM).timings[0].time_us
    print(f"raced {raced_us:.1f} us, alone {alone_us:.1f}, burst {burst_us:.1f}; {race.clock}")
    if abs(raced_us / alone_us - 1) > LIMIT:
        sys.exit(f"The race is off by more than {LIMIT:.0%}.")
    if raced_us < 0.99 * burst_us:
        sys.exit("The sustained race was faster than a burst.")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    try:
        device = open_device(0)
        device.make_current()
        (case,) = load_study("grid").for_gpu(device.kind).only("d128-s4096-full").cases
        compare(device, case.problem)
    except AttntuneError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
