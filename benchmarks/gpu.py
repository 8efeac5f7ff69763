"""Runs the hook on a GPU, with TF32 and autocast on, and compares verdicts and wall time with the CPU's."""

import copy
import time
from typing import Any

import torch
from torch import nn
from torch_geometric.data import Batch

from benchmarks.common import evaluate, options, print_table, trained
from benchmarks.generated import molecules
from benchmarks.speed import Case
from pyg_bound import BoundHook, Report, Threat


def timed(model: nn.Module, batch: Batch, threat: Threat, **settings: Any) -> tuple[Report, float]:
    """The second of two runs, since the first loads kernels."""
    hook = BoundHook(model, threat, held_out=True, **settings)
    evaluate(hook, [batch])
    start = time.perf_counter()
    return evaluate(hook, [batch]), time.perf_counter() - start


def compare(name: str, model: nn.Module, batch: Batch, threat: Threat, **settings: Any) -> dict[str, Any]:
    expected, on_cpu = timed(model, batch, threat, **settings)
    torch.cuda.reset_peak_memory_stats()
    with torch.autocast("cuda"):
        found, on_gpu = timed(copy.deepcopy(model).cuda(), batch.clone().cuda(), threat, **settings)
    differing = {
        f"other {kind} verdicts": int(((getattr(found, key) > 0) != (getattr(expected, key) > 0)).sum())
        for kind, key in (("attack", "attacked_margin"), ("proof", "certified_margin"))
    }
    times = {"CPU s": on_cpu, "GPU s": on_gpu, "speed-up": f"{on_cpu / on_gpu:.1f}"}
    return {"case": name, "threat": threat, **differing, **times, "GPU GB": torch.cuda.max_memory_allocated() / 2**30}


def main() -> None:
    root = options(__doc__).data_root
    torch.backends.cuda.matmul.allow_tf32 = True
    print(f"{torch.cuda.get_device_name()}, {torch.get_num_threads()} CPU threads, torch {torch.__version__}\n")
    gcn, _, test = trained("Mutagenicity", root)
    gin, whole = trained("Mutagenicity", root, "gin", 3, "sum")[0], Batch.from_data_list(test.graphs)
    rows = [compare("GCN, 868 molecules", gcn, whole, threat) for threat in (Threat(0.02), Threat(flips=1))]
    rows.append(compare("GIN, 868 molecules", gin, whole, Threat(0.002)))
    few = Batch.from_data_list(test.graphs[:64])
    rows += [compare("GCN, 64 molecules", gcn, few, threat) for threat in (Threat(0.02), Threat(0.02, 1), Threat(0, 2))]
    (case := Case("generated")).prepare(root)
    model = case.load(1)[0]
    rows.append(compare("GCN, 20,000 generated", model, molecules(20_000), Threat(0.02)))
    rows.append(compare("GCN, 100,000 nodes, unprovable", model, molecules(1, 100_000), Threat(0.5), attacks=[]))
    print_table(rows)


if __name__ == "__main__":
    main()
