import matplotlib
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=4,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
matplotlib.use("Agg")
# The graphs are tiny, and the tests run in parallel.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _no_outside_data(monkeypatch):
    monkeypatch.delenv("PYG_BOUND_DATA", raising=False)
