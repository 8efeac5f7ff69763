from benchmarks.coverage import study


def test_the_coverage_study_passes_the_bounds_and_catches_the_control():
    *bounds, control = study(rounds=3, population_size=2000)
    assert [row["failures"] for row in bounds] == [0, 0, 0]
    assert all(row["mean bound"] < 1 for row in bounds)
    assert control["failures"] == 3
