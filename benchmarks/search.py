"""Scores the search against random choice on a recording. Needs no GPU.

Each problem is searched alone and from nothing: no default, no table, no other problem's trials.
"""

import argparse
import random
import statistics

from attntune import paths
from attntune.families.base import Config
from attntune.families.space import Space
from attntune.measure.replay import open_recording
from attntune.search.proposer import Proposer
from attntune.workloads.study import load_study


def searched_us(space: Space, times: dict[Config, float], trials: int, seed: int) -> float:
    proposer, seen = Proposer(space, seed), []
    for _ in range(trials):
        config = proposer.suggest()
        proposer.claim(config)
        proposer.tell(config, times[config])
        seen.append(times[config])
    return min(seen)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", nargs="?", default="quick")
    parser.add_argument("--share", type=float, default=0.15, help="of each space to measure")
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()

    study = load_study(arguments.study)
    rig = open_recording(study, paths.DEFAULT_RESULTS)
    print(f"Median distance from the optimum, replayed from {rig.replay_of}")
    print(f"{'problem':28}{'configs':>8}{'trials':>8}{'search':>8}{'random':>8}")
    for case in study.cases:
        space = rig.space(case)
        times = {config: rig.screen(case.problem, config).time_us for config in space.configs}
        trials, seeds = round(arguments.share * len(times)), range(arguments.seeds)
        searched = (searched_us(space, times, trials, seed) for seed in seeds)
        drawn = (min(random.Random(seed).sample(list(times.values()), trials)) for seed in seeds)
        gaps = [statistics.median(found) / min(times.values()) - 1 for found in (searched, drawn)]
        print(f"{case.name:28}{len(times):8}{trials:8}{gaps[0]:8.2%}{gaps[1]:8.2%}")


if __name__ == "__main__":
    main()
