"""Digests that tie a certificate to the weights and the graphs that it was made for."""

import hashlib

from torch import nn

from pyg_bound.attacks.seeding import content_seeds, mix
from pyg_bound.lowering.snapshot import stored_tensors
from pyg_bound.program.graphs import Graphs

#: Sample digests add up modulo this, so they do not depend on order or batching.
MODULUS = 2**64


def weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for path, tensor in stored_tensors(model).items():
        digest.update(path.encode() + tensor.detach().double().cpu().numpy().tobytes())
    return digest.hexdigest()


def graph_digests(graphs: Graphs) -> list[int]:
    """A hash of each graph's content and label."""
    return mix(content_seeds(graphs, 0), graphs.y).tolist()


def sample_digest(graphs: Graphs) -> int:
    return sum(graph_digests(graphs)) % MODULUS
