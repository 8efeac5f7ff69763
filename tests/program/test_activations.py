import pytest
import torch
from hypothesis import given, settings

from pyg_bound.program.activations import SMOOTH, Rectifier
from pyg_bound.program.intervals import Interval
from tests.support.graphs import SEEDS

FUNCTIONS = {f"{name} {setting}": make(setting) for name, make in SMOOTH.items() for setting in (0.5, 3.0)}
FUNCTIONS |= {f"leak {leak}": Rectifier(torch.tensor([leak], dtype=torch.float64)) for leak in (-1.5, 0.2, 2.0)}
FUNCTIONS["relu"] = Rectifier()
every_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
SLACK = 1e-11


def spans(seed):
    """Narrow, wide and empty intervals, points across each, and a source of further random numbers."""
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.rand(*shape, generator=generator, dtype=torch.float64)

    centre, radius = (6 * draw(200, 1) - 3) * (draw(200, 1) > 0.1), 10 ** (4 * draw(200, 1) - 3) * (draw(200, 1) > 0.1)
    return Interval.around(centre, radius), centre + radius * torch.linspace(-1, 1, 401, dtype=torch.float64), draw


@every_function
@given(seed=SEEDS)
def test_the_band_the_image_and_the_lines_hold(function, seed):
    span, z, draw = spans(seed)
    value, image, (slope, offset, gap) = function(z), function.image(span), function.chord(span)
    assert ((image.lower - SLACK <= value) & (value <= image.upper + SLACK)).all()
    assert ((value - slope * z - offset).abs() <= gap + SLACK).all()
    coefficient = 2 * draw(200, 1, 1) - 1
    for tuning in (None, draw(200, 1, 1)):
        slope, offset = function.pull_back(coefficient, span, tuning)
        assert (coefficient[:, 0] * value >= slope[:, 0] * z + offset[:, 0] - SLACK).all()


@every_function
@settings(max_examples=8)
@given(seed=SEEDS)
def test_the_secants_hold(function, seed):
    span, z, _ = spans(seed)
    first, last = seed % 200, seed % 200 + seed % 3 * 100
    upward, downward = function.secants(Interval(z[:, first, None], z[:, last, None]), span)
    for start in (z[:, first, None], z[:, last, None]):
        step, change = z - start, function(z) - function(start)
        for slopes, side in ((upward, step > 0), (downward, step < 0)):
            allowed = slopes * Interval.point(step)
            assert ((allowed.lower - SLACK <= change) & (change <= allowed.upper + SLACK))[side].all()


@every_function
def test_the_lipschitz_constant_holds_and_is_nearly_reached(function):
    z = torch.linspace(-30, 30, 60_001, dtype=torch.float64)
    steepest = (function(z).diff() / z.diff()).abs().max()
    assert 0.99 * function.lipschitz <= steepest <= function.lipschitz + 1e-9
