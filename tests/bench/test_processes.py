"""Real processes that are killed: local workers, the caller, and a Dask worker on loopback."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal

from pyg_bound.bench import read_run, run
from tests.bench.own import HERE, numbers, scripted, suite, trainers, wait_for

psutil = pytest.importorskip("psutil")
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}


@contextmanager
def python(folder, *arguments):
    folder.mkdir(exist_ok=True)
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=ENVIRONMENT, start_new_session=True)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_worker_that_dies_fails_only_its_own_cells(tmp_path):
    (tmp_path / "die").touch()
    content = suite(scripted(tmp_path), {"model": "gcn"})
    frame = run(content, tmp_path / "out", workers=2, progress=False)
    assert list(frame.status) == ["failed", "ok", "failed", "ok"]
    assert "SIGKILL" in frame.error[0]
    (tmp_path / "die").unlink()
    mended, serial = (run(content, tmp_path / name, workers=1, progress=False) for name in ("out", "serial"))
    assert_frame_equal(numbers(mended), numbers(serial))


def test_workers_end_without_leaking_a_semaphore(tmp_path):
    code = f"from pyg_bound.bench import run; run({suite({'model': 'gcn'})!r}, 'out', workers=2, progress=False)"
    ended = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True)
    assert {result.status for result in read_run(tmp_path / "out")} == {"ok"}
    assert "leaked" not in ended.stderr


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)], ids=["kill", "ctrl-c"])
def test_stopping_the_command_keeps_finished_cells_and_leaves_no_worker(sent, status, tmp_path):
    (path := tmp_path / "suite.toml").write_text(
        f"datasets = ['{HERE}:rings']\nboards = [{{ eps = 0.1 }}]\nsettings.epochs = 1\n"
        f"defenses = [{{ defense = '{HERE}:Scripted', settings.folder = '{tmp_path}' }}, 'majority']"
    )
    (tmp_path / "hold").touch()
    out = tmp_path / "out"
    # A process started in the background inherits an ignored SIGINT.
    code = "import signal, typer; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += "from pyg_bound.cli.bench import bench; typer.run(bench)"
    with python(tmp_path, "-c", code, str(path), "--out", str(out), "--workers", "2") as process:
        wait_for(lambda: process.poll() is not None or (trainers(tmp_path) and list(out.glob("cells/*.json"))))
        (os.killpg if sent == signal.SIGINT else os.kill)(process.pid, sent)
        assert process.wait(120) == status
    wait_for(lambda: is_gone(trainers(tmp_path)[0]))
    (kept,) = read_run(out)
    (tmp_path / "hold").unlink()
    assert list(run(path, out, workers=1, progress=False).status) == ["ok", "ok"]
    assert kept in read_run(out)


def test_a_cluster_that_loses_a_worker_gives_the_serial_results(tmp_path):
    distributed = pytest.importorskip("distributed")
    content = suite(scripted(tmp_path), "certified", seeds=[0, 1], attacks="auto")
    (tmp_path / "hold").touch()
    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    loopback += ["--scheduler-file", str(info := tmp_path / "scheduler.json")]
    with ThreadPoolExecutor(1) as thread, ExitStack() as stack:
        stack.enter_context(python(tmp_path, "-m", "distributed.cli.dask_scheduler", "--port", "0", *loopback))
        command = ["-m", "distributed.cli.dask_worker", "--no-nanny", "--nthreads", "1", *loopback]
        workers = [stack.enter_context(python(tmp_path / name, *command)) for name in "ab"]
        wait_for(lambda: info.exists() and info.read_text().endswith("}"))
        address = json.loads(info.read_text())["address"]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=240)
        running = thread.submit(run, content, tmp_path / "out", scheduler=address, progress=False)
        wait_for(lambda: running.done() or trainers(tmp_path))
        assert not running.done(), running.result()
        next(worker for worker in workers if worker.pid == trainers(tmp_path)[0]).kill()
        (tmp_path / "hold").unlink()
        frame = running.result(240)
    assert set(frame.status) == {"ok"} and len(trainers(tmp_path)) == 3
    assert_frame_equal(numbers(frame), numbers(run(content, tmp_path / "serial", workers=1, progress=False)))


def test_a_scheduler_that_goes_away_is_named(tmp_path):
    distributed, dask = pytest.importorskip("distributed"), pytest.importorskip("dask")
    options = {"host": "127.0.0.1", "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with dask.config.set({"distributed.comm.timeouts.connect": "2s"}), ThreadPoolExecutor(1) as thread:
        with distributed.LocalCluster(n_workers=0, **options) as cluster:
            address = cluster.scheduler_address
            running = thread.submit(run, suite("majority"), tmp_path, scheduler=address, progress=False)
            wait_for(lambda: running.done() or len(cluster.scheduler.tasks) == 2)
        with pytest.raises(ConnectionError, match="was lost"):
            running.result(240)
        with pytest.raises(ConnectionError, match="No Dask scheduler answers"):
            run(suite("majority"), tmp_path, scheduler=address, progress=False)
    assert read_run(tmp_path) == []
