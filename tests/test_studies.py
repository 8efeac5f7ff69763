from collections import Counter

import pytest

from benchmarks.coverage import study
from benchmarks.soundness import run_round
from pyg_bound import Threat


def test_the_coverage_study_passes_the_bounds_and_catches_the_control():
    *bounds, control = study(rounds=3, population_size=2000)
    assert [row["failures"] for row in bounds] == [0, 0, 0]
    assert all(row["mean bound"] < 1 for row in bounds)
    assert control["failures"] == 3


def totals(seeds, **options):
    found = Counter()
    for seed in seeds:
        for (_, name), count in run_round(seed, **options).items():
            found[name] += count
    return found


@pytest.mark.parametrize("first", [0, 10, 20])
def test_a_slice_of_the_soundness_campaign(first):
    found = totals(range(first, first + 10))
    assert found["violations"] == 0 and found["certified"] > found["cases"] / 3


@pytest.mark.parametrize(
    "weaker",
    [
        lambda threat: Threat(0.95 * threat.eps, threat.flips),
        lambda threat: Threat(threat.eps, threat.flips - 1 if threat.flips in (1, 2, 3) else threat.flips),
    ],
    ids=["smaller eps", "one flip fewer"],
)
def test_the_campaign_catches_a_verifier_that_covers_too_little(weaker):
    assert any(totals([seed], claimed=weaker)["violations"] for seed in range(20))
