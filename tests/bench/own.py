"""A user's own dataset, model and defenses, which the tests name by import path."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch_geometric.data import Data

from pyg_bound.defenses import Defense
from pyg_bound.models import GCN

HERE = "tests.bench.own"


def rings(count=30):
    generator, graphs = torch.Generator().manual_seed(0), []
    for index in range(count):
        nodes = torch.arange(4 + index % 3)
        edges = torch.stack([nodes, nodes.roll(1)])
        x = torch.rand(len(nodes), 3, generator=generator) + torch.eye(3)[index % 2]
        graphs.append(Data(x=x, edge_index=torch.cat([edges, edges.flip(0)], 1), y=torch.tensor([index % 2])))
    return graphs


def narrow(features, classes):
    return GCN(features, 4, classes, 2)


@dataclass
class Scripted(Defense):
    """Logs each training's process in ``folder/log``, then misbehaves as the files in that folder say."""

    ignores_threat = True
    folder: str = ""

    def fit(self, model, graphs, threat, progress):
        folder = Path(self.folder)
        with (folder / "log").open("a") as log:
            print(os.getpid(), file=log)
        if (folder / "raise").exists():
            raise RuntimeError("told to fail")
        if (folder / "die").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        while (folder / "hold").exists():
            time.sleep(0.05)
        super().fit(model, graphs, threat, progress)


def suite(*defenses, **changes):
    return {
        "datasets": [f"{HERE}:rings"],
        "settings": {"epochs": 2},
        "attacks": [],
        "effort": "fast",
        "defenses": list(defenses),
        "boards": [{"eps": 0.02}, {"flips": 1}],
        **changes,
    }


def scripted(folder):
    return {"defense": f"{HERE}:Scripted", "label": "scripted", "settings": {"folder": str(folder)}}


def trainers(folder):
    return [int(pid) for pid in (folder / "log").read_text().split()] if (folder / "log").exists() else []


def numbers(frame):
    return frame.drop(columns=["train_seconds", "evaluate_seconds"])


def wait_for(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, "the condition never came about"
        time.sleep(0.05)
