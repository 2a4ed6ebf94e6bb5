"""One shape as inference and training pose it. The timings are made up."""

from dataclasses import replace

from attntune.backends import registry
from attntune.store.records import PeerResult, Trial
from tests.support import folders, samples

PROBLEMS = {
    "plain": folders.SHORT,
    "dropped": replace(folders.SHORT, dropout=0.2),
    "backward": replace(folders.SHORT, op="backward"),
    "repeatable": replace(folders.SHORT, op="backward", deterministic=True),
}


def config_for(problem, arch="sm_90"):
    return registry.default_config(problem, arch)


def write_runs(results):
    """A tune and a bench. Every time is 100 us, and the peer's is 100 us more for each problem."""
    tuned = [samples.result(p, config_for(p), 100, name=name) for name, p in PROBLEMS.items()]
    trials = [Trial(problem=result.name, at_s=1, **dict(result.winner)) for result in tuned]
    folders.write(results, tuned, 0, trials)
    benched = [
        result.model_copy(
            update={"peers": (PeerResult(name="fa2", timing=samples.timing(100 * n)),)}
        )
        for n, result in enumerate(tuned, start=1)
    ]
    folders.write(results, benched, 1, kind="bench")
