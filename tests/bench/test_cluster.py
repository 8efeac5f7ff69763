"""What a Dask worker runs, without a cluster."""

import random

import pytest

from pyg_bound.bench.cluster import perform_beside_dask
from pyg_bound.bench.plan import plan
from pyg_bound.bench.suite import read_suite
from pyg_bound.bench.worker import Task, perform
from pyg_bound.lowering import Replica
from tests.bench.own import suite


@pytest.mark.parametrize(("draws", "is_refused"), [(1, False), (10**6, True)])
def test_a_stray_draw_fails_no_cell_but_steady_draws_do(draws, is_refused, monkeypatch):
    (job, *_), data = plan(read_suite(suite({"model": "gcn"})), None)
    packed = data[job.cell.fingerprint]
    weights, logits, left = perform(Task(job.cell), packed).value, Replica.logits, iter(range(draws))

    def interrupted(self, graphs):
        if next(left, None) is not None:
            random.random()
        return logits(self, graphs)

    monkeypatch.setattr(Replica, "logits", interrupted)
    error = perform_beside_dask(Task(job.cell, weights), packed).error
    assert "random generator" in error if is_refused else error is None
