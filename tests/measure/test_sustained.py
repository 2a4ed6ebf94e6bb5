"""The sustained timer, on a make-believe card with a queue, a power controller and heat."""

import itertools
import math
from types import SimpleNamespace

import pytest

from attntune.gpu.nvml import Clock
from attntune.measure import sustained, timer

CONFIRM, SCREEN = timer.confirming("sustained"), timer.screening("sustained")


class Card:
    """Its slowdown follows the running kernel's `draw` within 0.1 s, and its heat over seconds."""

    def __init__(self, monkeypatch, heat=lambda loaded_s: 1.0):
        self.host_us = self.free_us = self.loaded_us = 0.0
        self.slowdown, self.heat = 1.0, heat
        self.names, self.last_idle_us = [], 0.0
        card = self

        class Queue:
            def __init__(self):
                self.handle, self.until_us = self, 0.0

            def synchronize(self):
                card.host_us = max(card.host_us, self.until_us)

        class Mark:
            def record(self, stream):
                self.at_us = max(stream.until_us, card.host_us)

            def delay(self, stream):
                stream.until_us = max(stream.until_us, self.at_us)

            def microseconds_since(self, start):
                assert self.at_us <= card.host_us, "the driver refuses an event that is yet to come"
                return self.at_us - start.at_us

        def sleep(seconds):
            self.host_us += 1e6 * seconds

        clock = SimpleNamespace(sleep=sleep, monotonic=lambda: self.host_us / 1e6)
        for module in (timer, sustained):
            monkeypatch.setattr(module, "Event", Mark)
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(sustained, "Stream", Queue)
        self.stream = Queue()
        self.timer = timer.Timer(self.stream, self)
        self.timer._random.seed(0)

    def clock(self):
        busy = self.stream.until_us > self.host_us
        return Clock(round(2000 / self.slowdown), ("power cap",)) if busy else Clock(2000, ())

    def candidate(self, name, call_us, draw):
        def replay(launches):
            self.host_us += 50
            if self.stream.until_us < self.host_us:
                self.stream.until_us = self.last_idle_us = self.host_us
                self.slowdown, self.names = 1.0, []
            took_us = launches * call_us * self.slowdown * self.heat(self.loaded_us / 1e6)
            self.slowdown += (draw - self.slowdown) * (1 - math.exp(-took_us / 25_000))
            self.stream.until_us += took_us
            self.loaded_us += took_us
            self.names.append(name)

        return lambda launches: lambda: replay(launches)

    def race_s(self, candidates, protocol=CONFIRM):
        began_us = self.host_us
        self.race = self.timer.race(candidates, 1, protocol)
        return (self.host_us - began_us) / 1e6


def four(card):
    """`hungry` is the fastest in a burst, and `frugal` under load."""
    kernels = (("hungry", 500, 1.3), ("frugal", 560, 1.1), ("long", 7000, 1.2), ("short", 5, 1.0))
    return [card.candidate(*kernel) for kernel in kernels]


def test_each_contender_runs_at_its_own_clock_and_the_card_never_idles(monkeypatch):
    card = Card(monkeypatch)
    took_s = card.race_s(four(card))
    times_us = [timing.time_us for timing in card.race.timings]
    assert times_us == pytest.approx([650, 616, 8400, 5], rel=0.002)
    assert [len(timing.samples_us) for timing in card.race.timings] == [6] * 4
    assert card.last_idle_us < 0.3e6 < 1e6 * took_s  # only while the graphs are being sized
    assert card.race.clock.sm_mhz == pytest.approx(2000 / 1.3, abs=3)
    assert card.race.clock.throttle_reasons == ("power cap",)

    turns = [name for name, _ in itertools.groupby(card.names)][-17:-1]
    assert turns[4:] != turns[:-4]
    burst = card.timer.race(four(card)[:2], 1, timer.CONFIRM).timings
    assert burst[0].time_us < burst[1].time_us


def test_timing_waits_until_the_card_has_warmed_up(monkeypatch):
    card = Card(monkeypatch, heat=lambda loaded_s: 1 + 0.02 * min(loaded_s, 3.6))
    card.race_s(four(card))
    assert card.race.timings[0].samples_us == pytest.approx([650 * 1.072] * 6, rel=0.003)


def test_the_cost_is_what_the_budget_and_the_timeout_expect(monkeypatch):
    card = Card(monkeypatch)
    cold_s, warm_s = (card.race_s(four(card)) for _ in range(2))
    assert warm_s + 1.5 < cold_s
    assert warm_s == pytest.approx(CONFIRM.typical_s(4, 500), rel=0.1)

    restless = Card(monkeypatch, heat=lambda loaded_s: 1 + 0.05 * loaded_s)
    assert cold_s + 1.5 < restless.race_s(four(restless)) < CONFIRM.longest_s(4, 500)


def test_screening_is_one_short_turn_under_the_candidates_own_load(monkeypatch):
    card = Card(monkeypatch)
    assert card.race_s(four(card)[:1], SCREEN) < 0.25
    assert card.race.timings[0].samples_us == pytest.approx([650] * 3, rel=0.002)
