import math
import random
import statistics

from attntune import paths
from attntune.families.space import space_of
from attntune.measure.replay import open_recording
from attntune.search.proposer import Proposer
from attntune.workloads.study import Case, load_study
from tests.support import samples


def search(space, time_of, trials, seed):
    proposer, tried = Proposer(space, seed), []
    while len(tried) < trials and not proposer.exhausted:
        tried.append(proposer.suggest())
        assert proposer.claim(tried[-1])
        proposer.tell(tried[-1], time_of(tried[-1]))
    return tried


def test_it_proposes_every_legal_config_once_even_if_most_fail():
    space = space_of(Case("x", 1, samples.problem(head_dim=256)), "sm_90")
    tried = search(space, lambda c: 1.0 if c.knobs["ping_pong"] else math.inf, 10_000, seed=0)
    assert sorted(tried, key=str) == sorted(space.configs, key=str)


def test_it_reaches_values_that_are_legal_only_in_a_corner():
    space = space_of(Case("x", 1, samples.problem(head_dim=128)), "sm_90")
    tried = search(space, lambda c: 1000 - c.knobs["key_tile"], 40, seed=0)
    assert {config.knobs["query_tile"] for config in tried} == {64, 128, 192}


def test_it_beats_random_choice_on_a_recorded_space(tmp_path):
    study = load_study("quick").only("bert-large-b32-s512")
    rig, (case,) = open_recording(study, paths.REFERENCE), study.cases
    space = rig.space(case)
    times = {config: rig.screen(case.problem, config).time_us for config in space.configs}
    searched = [min(map(times.get, search(space, times.get, 80, seed))) for seed in range(5)]
    drawn = [min(random.Random(seed).sample(list(times.values()), 80)) for seed in range(50)]
    assert statistics.median(searched) < 0.99 * statistics.median(drawn)
