import pytest

from attntune.analysis.compare import compare, suite_speedup, training_speedup, wins_paired
from attntune.measure.stats import summarize
from attntune.store.records import PeerResult
from tests.support.samples import config, problem, result, timing


@pytest.mark.parametrize(
    ("other_us", "noise", "expected"),
    [
        (101.2, 0, "faster"),
        (100.8, 0, "tie"),
        (99.2, 0, "tie"),
        (98.8, 0, "slower"),
        (103, 0.02, "tie"),
    ],
)
def test_a_difference_must_beat_the_margin_and_the_noise(other_us, noise, expected):
    assert compare(timing(100), timing(other_us, noise), margin=0.01) == expected


def test_a_suite_is_the_geometric_mean_over_each_problems_fastest_peer():
    def raced(name, *peer_us):
        peers = [PeerResult(name=str(us), timing=us and timing(us)) for us in peer_us]
        return result(problem(), config(), 10, name=name).model_copy(update={"peers": peers})

    suite = suite_speedup([raced("a", 80, 90), raced("b", None, 5), raced("no peer", None)])
    assert suite.geometric_mean == pytest.approx(2)
    assert (suite.worst, suite.worst_problem, suite.problems) == (0.5, "b", 2)


def test_a_training_step_adds_up_the_times_of_its_two_passes():
    def raced(ours_us, peer_us, **shape):
        peers = [PeerResult(name="fa3", timing=timing(peer_us))]
        return result(problem(**shape), config(), ours_us).model_copy(update={"peers": peers})

    forward, backward = raced(10, 20), raced(30, 30, op="backward", deterministic=True)
    unpaired = [raced(1, 9, heads=16), raced(1, 9, op="backward", causal=True)]
    suite = training_speedup([backward, *unpaired, forward])
    assert (suite.geometric_mean, suite.problems) == (pytest.approx(1.25), 1)
    assert training_speedup(unpaired) is None


@pytest.mark.parametrize(("wins", "rounds", "clear"), [(8, 9, True), (7, 9, False), (3, 3, False)])
def test_a_paired_win_needs_more_rounds_than_luck_would_give(wins, rounds, clear):
    subject = summarize([90] * wins + [101] * (rounds - wins))
    assert wins_paired(subject, summarize([100] * rounds), margin=0.01) == clear
