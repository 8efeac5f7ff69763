"""Made-up entries that pass a plain check, and the command line."""

import hashlib
import json
import math

import numpy as np
import typer
from safetensors.numpy import save
from scipy.stats import beta
from typer.testing import CliRunner

from pyg_bound.bench.leaderboard.entry import Entry
from pyg_bound.bench.leaderboard.folder import Folder
from pyg_bound.bench.runs import write_atomically
from pyg_bound.cli.leaderboard import leaderboard, submit

HOSTILE = '=1+1;@A1 <img src=x onerror=alert(1)></script> | [a](b) `c` **d** \\| " & www.e.f'
SIZE = 200

app = typer.Typer()
app.command()(submit)
app.add_typer(leaderboard, name="leaderboard")


def command(root, *arguments):
    words = arguments if arguments[0] == "submit" else ("leaderboard", *arguments)
    return CliRunner().invoke(app, [*map(str, words), "--root", str(root)], catch_exceptions=False)


def path_of(root, label):
    return next((root / "entries").glob(f"*_{label}.json"))


def edit(root, label, change):
    entry = json.loads((path := path_of(root, label)).read_text())
    change(entry)
    path.write_text(json.dumps(entry))


def holdout(wrong, size):
    value = 1.0 if wrong == size else float(beta.ppf(0.95, wrong + 1, size - wrong))
    terms = {"not_verified": wrong, "num_graphs": size, "delta": 0.05, "verified_error": wrong / size}
    terms["sampling_slack"] = value - wrong / size
    return {"value": value, "raw": value, "log10_raw": math.log10(value), "proved": True, "terms": terms}


def weights_of(text):
    content = save({"weight": np.frombuffer(text.encode(), np.uint8)})
    return hashlib.sha256(content).hexdigest(), content


def made_up(label, *counts, dataset="toy", threat=None, matrix=None):
    """``counts`` holds each seed's clean, attacked and verified mistakes; ``matrix`` those of 50 for each attack."""
    results = [
        {
            "num_graphs": SIZE,
            "majority_error": 0.4,
            "clean_error": clean / SIZE,
            "attacked_error": attacked / SIZE,
            "verified_error": verified / SIZE,
            "not_verified": verified,
            "bounds": {"holdout": holdout(verified, SIZE)},
            "seed": seed,
            "weights": weights_of(label)[0],
            "versions": {"torch": "2.13.0"},
            "train_seconds": 1.0,
            "evaluate_seconds": 2.0,
        }
        for seed, (clean, attacked, verified) in enumerate(counts)
    ]
    results[0]["attack_matrix"] = {
        name: {"num_graphs": 50, "clean_error": min(matrix.values()) / 50, "attacked_error": wrong / 50}
        for name, wrong in (matrix or {}).items()
    }
    cell = {"dataset": dataset, "fingerprint": "0" * 64, "threat": threat or {"eps": 0.02}}
    cell |= {"label": label, "defense": label, "matrix": {"attacks": list(matrix or ())}}
    return Entry(format_version=1, cell=cell, results=results)


def baselines(seeds=2, **board):
    return [
        made_up("majority", *[(80,) * 3] * seeds, **board),
        made_up("structure-blind", *[(60,) * 3] * seeds, **board),
    ]


def write(root, entries):
    folder = Folder(root)
    for entry in entries:
        sha256, content = weights_of(entry.cell.label)
        write_atomically(folder.weights_path(sha256), content)
        write_atomically(folder.entry_path(entry), entry.to_bytes())
    return root
