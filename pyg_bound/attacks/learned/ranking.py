"""What a policy makes of each flip of one graph."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch_geometric.data import Data

from pyg_bound.attacks.learned.features import FEATURES, State
from pyg_bound.attacks.learned.policy import Policy
from pyg_bound.attacks.learned.recorder import read_all, tasks_on
from pyg_bound.lowering import Replica
from pyg_bound.modes import own_modes
from pyg_bound.threat import Threat

if TYPE_CHECKING:
    import pandas as pd


@own_modes()
def rank_flips(
    policy: Policy, model: nn.Module, graph: Data, *, forward_kwargs: Mapping[str, Any] | None = None
) -> "pd.DataFrame":
    """A row for each pair of nodes, likeliest first: its ``probability`` as first flip, ``reward`` and features."""
    import pandas as pd

    threat, replica = Threat(flips=1), Replica(model, forward_kwargs)
    graphs = read_all(graph, threat, replica)
    if len(graphs) != 1 or graphs.num_nodes < 2:
        raise ValueError("rank_flips takes one graph, with at least two nodes")
    ((_, task),) = tasks_on(replica, graphs, threat, 0)
    ((_, pairs, table),) = State(task.subject, task.clean, task.clean, 1).blocks(gradient=True)
    mixture = policy.mixture(graphs.device)
    values = torch.cat([mixture.log_probabilities(table).exp(), mixture.rewards(table), table.features[0]])
    index = pd.MultiIndex.from_arrays(list(pairs.T.cpu().numpy()), names=["first", "second"])
    frame = pd.DataFrame(values.T.cpu().numpy(), index, ["probability", "reward", *FEATURES])
    return frame.sort_values("probability", ascending=False, kind="stable")
