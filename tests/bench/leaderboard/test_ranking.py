import math

import pytest
import torch
from scipy.stats import beta
from torch_geometric.data import Batch

from pyg_bound import BoundHook, Threat
from pyg_bound.bench.cells import _bound_record
from pyg_bound.bench.leaderboard.certificates import recomputed
from pyg_bound.bench.leaderboard.ranking import Figure, rank_board, shared_ranks
from pyg_bound.bench.leaderboard.text import mean_text
from pyg_bound.bench.records import BoundRecord
from pyg_bound.datasets import load_dataset
from pyg_bound.defenses import DEFENSES, defend
from tests.bench.leaderboard.helpers import SIZE, baselines, made_up


def rows(*entries):
    board = rank_board([*baselines(), *entries], lambda entry: False)
    return {row.entry.cell.label: row for row in board.rows}


@pytest.mark.parametrize(
    ("figures", "ranks"),
    [
        ([(0.1, 0.02), (0.11, 0.0), (0.3, 0.02)], [1, 1, 3]),
        ([(0.1, 0.0), (0.11, 0.02)], [1, 1]),
        ([(0.3, 0.0), (0.1 + 0.2, 0.0), (0.31, 0.0)], [1, 1, 3]),
        ([(0.1, 0.015), (0.11, 0.015), (0.12, 0.015)], [1, 1, 3]),
        ([(0.1, 0.0), (0.2, 0.0), (0.9, 0.5)], [1, 2, 3]),
    ],
)
def test_entries_closer_than_their_spread_share_a_rank(figures, ranks):
    assert list(shared_ranks({str(i): Figure(*figure) for i, figure in enumerate(figures)}).values()) == ranks


def test_certificates_share_delta_among_every_seeds_model():
    figures = rows(made_up("a", (10, 20, 30), (10, 24, 40)))["a"].figures
    bounds = [beta.ppf(1 - 0.05 / 6, wrong + 1, SIZE - wrong) for wrong in (30, 40)]
    assert figures["certificate"] == pytest.approx((sum(bounds) / 2, (bounds[1] - bounds[0]) / math.sqrt(2)))
    assert figures["verifier_gap"].mean == pytest.approx(0.065)
    assert figures["tightness"].mean == pytest.approx(0.065 + figures["sampling_slack"].mean)


def test_three_ranks_and_the_marks():
    found = rows(
        made_up("loose", *[(5, 10, 31)] * 2),
        made_up("edge", *[(5, 20, 40)] * 2),
        made_up("broken", *[(5, 200, 200)] * 2),
    )
    assert {label: row.ranks for label, row in found.items()} == {
        "loose": {"attacked": 1, "certificate": 1, "tightness": 2},
        "edge": {"attacked": 2, "certificate": 2, "tightness": 3},
        "structure-blind": {"attacked": 3, "certificate": 3, "tightness": 1},
        "majority": {"attacked": 4, "certificate": 4},
        "broken": {"attacked": 5, "certificate": 5},
    }
    assert [row.marks for row in found.values()] == [["unproved"], [], [], *[["no better than majority"]] * 2]


def test_a_gap_takes_the_attacked_error_from_raw_and_survives_overflow():
    entry = made_up("a", *[(10, 20, 30)] * 2)
    terms = {"num_graphs": 800, "verified_error": 0.1, "margin_error": 0.5, "nats": 1600 - math.log(6), "tail": 0}
    for result in entry.results:
        result.bounds["spectral"] = BoundRecord(value=1, raw=1.5, log10_raw=0.2, proved=True, terms=terms)
        result.bounds["paper"] = BoundRecord(value=1, raw=None, log10_raw=400, proved=False, terms=terms)
    figures = rows(entry)["a"].figures
    assert figures["log10_spectral_gap"].mean == pytest.approx(math.log10(1.5 - 0.1))
    assert figures["log10_paper_gap"].mean == 400
    assert "log10_isotropic_gap" not in figures


def test_a_certificate_is_rounded_up():
    assert [mean_text(Figure(0.12341, 0), key) for key in ("certificate", "attacked")] == ["12.4", "12.3"]


@pytest.mark.parametrize("defense", ["certified", "self-certified"])
def test_recomputed_bounds_are_the_hooks(defense, toy):
    graphs, threat = load_dataset("TOY", toy / "data").graphs, Threat(eps=0.01)
    model = defend(DEFENSES[defense](epochs=2, batch_size=16), graphs, threat)
    reports = []
    for candidates in (1, 30):
        hook = BoundHook(model, threat, candidates=candidates, attacks=[], effort="fast", gamma=2**-6)
        hook.update(Batch.from_data_list(graphs))
        reports.append(hook.compute())
    alone, shared = reports
    bounds = {name: _bound_record(alone, name) for name in alone.bounds}
    result = made_up("a", (0, 0, 0)).results[0].model_copy(update={"bounds": bounds})
    assert ("self-certified" if defense == "self-certified" else "spectral") in bounds
    for name, expected in shared.bounds.items():
        found = recomputed(result, name, 0.05, 30)
        torch.testing.assert_close((found.value, found.raw), (expected.value, expected.raw), rtol=1e-10, atol=0)
        assert not found.proved or found.raw > alone.bounds[name].raw
