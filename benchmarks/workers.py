"""Times a suite on one worker and on two, then a rerun: python -m benchmarks.workers"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import parser
from pyg_bound.bench import read_run


def timed(suite: str, out: Path, workers: int, data_root: str | None) -> float:
    """The whole command's seconds, with its start-up."""
    command = [sys.executable, "-m", "pyg_bound", "bench", suite, "--out", str(out), "--workers", str(workers)]
    start = time.perf_counter()
    subprocess.run(command + (["--data-root", data_root] if data_root else []), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    options = parser(__doc__)
    options.add_argument(
        "--suite", default=str(Path(__file__).parent / "suites" / "workers.toml"), help="a built-in name or a TOML file"
    )
    arguments = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders = {workers: Path(scratch, str(workers)) for workers in (1, 2)}
        one, two, rerun = (timed(arguments.suite, folders[n], n, arguments.data_root) for n in (1, 2, 2))
        serial, parallel = (
            [result.model_dump(exclude={"train_seconds", "evaluate_seconds"}) for result in read_run(folder)]
            for folder in folders.values()
        )
    print("| run | seconds | speed-up |\n|---|--:|--:|")
    print(f"| one worker | {one:.1f} | |\n| two workers | {two:.1f} | {one / two:.2f} |\n| rerun | {rerun:.1f} | |")
    if serial != parallel:
        sys.exit("The two runs gave different results.")
    print(f"\nBoth runs gave the same results in all {len(serial)} cells.")


if __name__ == "__main__":
    main()
