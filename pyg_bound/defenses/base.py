"""The defense interface, its registry, and the one training loop."""

import copy
import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from tqdm import tqdm

from pyg_bound.defenses.losses import Loss
from pyg_bound.errors import unknown_name
from pyg_bound.intake import UNLABELLED, read_graphs, refuse_graphs
from pyg_bound.lowering.calling import call
from pyg_bound.models import GraphClassifier
from pyg_bound.modes import own_modes
from pyg_bound.program.graphs import Graphs
from pyg_bound.randomness import private_randomness
from pyg_bound.threat import Threat


@dataclass
class Defense:
    """Plain training. A defense overrides any of :meth:`architecture`, :meth:`wrap`, :meth:`loss` and :meth:`fit`.

    Args:
        anneal: The learning rate falls to zero along a cosine.
        warm_up: The shares of training at which the threat starts to grow and reaches its full size.
    """

    name: ClassVar[str] = "none"
    ignores_threat: ClassVar[bool] = True
    epochs: int = 40
    learning_rate: float = 0.01
    batch_size: int = 128
    weight_decay: float = 0.0
    anneal: bool = False
    warm_up: tuple[float, float] = (0.0, 0.3)

    def training_threat(self, threat: Threat) -> Threat:
        """The part of the threat that the trained model depends on. Threats that agree in it share one model."""
        # Not inherited, so that a subclass which does use the threat cannot be handed the wrong model.
        return Threat() if vars(type(self)).get("ignores_threat") else threat

    def architecture(self, graphs: Graphs, classes: int, threat: Threat) -> nn.Module:
        """The model to train when the user brings none."""
        return GraphClassifier(graphs.features.size(1), classes)

    def wrap(self, model: nn.Module, threat: Threat) -> nn.Module:
        """The defended model, before training."""
        return model

    def loss(self, model: nn.Module, threat: Threat, num_graphs: int) -> Loss:
        return Loss(model, threat)

    def fit(self, model: nn.Module, graphs: Graphs, threat: Threat, progress: bool) -> None:
        """Trains the wrapped model in place."""
        self.descend(model.parameters(), self.loss(model, threat, len(graphs)).on, graphs, progress)

    def descend(
        self, parameters: Iterable[Tensor], loss: Callable[[Graphs, float], Tensor], graphs: Graphs, progress: bool
    ) -> None:
        """Minimises ``loss(batch, strength)`` with Adam."""
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        optimiser = torch.optim.AdamW(trained, self.learning_rate, weight_decay=self.weight_decay, fused=True)
        start, full = self.warm_up
        count = math.ceil(len(graphs) / self.batch_size)
        epochs = tqdm(range(self.epochs), desc=f"training ({self.name})", unit="epoch", disable=not progress)
        for epoch in epochs:
            total = 0.0
            for step, index in enumerate(torch.randperm(len(graphs)).to(graphs.device).tensor_split(count)):
                done = (epoch + step / count) / self.epochs
                if self.anneal:
                    optimiser.param_groups[0]["lr"] = self.learning_rate * (1 + math.cos(math.pi * done)) / 2
                value = loss(graphs.select(index), 1.0 if done >= full else max(0.0, (done - start) / (full - start)))
                if not bool(value.isfinite()):
                    raise FloatingPointError(
                        f"the {self.name} loss became {float(value.detach())} in epoch {epoch + 1}"
                    )
                optimiser.zero_grad()
                value.backward()
                optimiser.step()
                total += float(value.detach())
            epochs.set_postfix(loss=f"{total / count:.3f}", refresh=False)
        if not all(bool(parameter.isfinite().all()) for parameter in trained):
            raise FloatingPointError(f"the last step of {self.name} left NaN or infinite weights; train in float32")


DEFENSES: dict[str, type[Defense]] = {Defense.name: Defense}
D = TypeVar("D", bound=type[Defense])


def register_defense(defense: D) -> D:
    """Makes a defense class, with its default settings, available under its ``name``."""
    DEFENSES[defense.name] = defense
    return defense


def resolve_defense(defense: str | Defense) -> Defense:
    if isinstance(defense, Defense):
        return defense
    if defense not in DEFENSES:
        raise unknown_name("defense", defense, DEFENSES)
    return DEFENSES[defense]()


def defend(
    defense: str | Defense,
    graphs: Iterable[Data],
    threat: Threat,
    model: nn.Module | Callable[[], nn.Module] | None = None,
    *,
    num_classes: int | None = None,
    seed: int = 0,
    progress: bool = False,
    train: bool = True,
) -> nn.Module:
    """A defended model, trained on ``graphs`` and in eval mode.

    Args:
        model: A model, of which a copy is trained, or a function that builds one with torch and NumPy seeded.
            By default the defense picks an architecture for the threat.
        num_classes: For that architecture. By default one more than the largest label.
        train: If False the model is only built, ready for stored weights.
    """
    chosen, listed = resolve_defense(defense), list(graphs)
    if not listed:
        raise ValueError("there are no graphs to train on")
    with own_modes(gradients=True):
        data = read_graphs(Batch.from_data_list(listed), threat)
        refuse_graphs(data.y == UNLABELLED, "has no label y, which training needs")
        with private_randomness(seed):
            # PyG names a Sequential's generated forward by a draw from `random`, which must not repeat.
            random.seed()
            if model is None:
                base = chosen.architecture(data, num_classes or int(data.y.max()) + 1, threat).to(data.device)
            else:
                base = copy.deepcopy(model) if isinstance(model, nn.Module) else model()
            defended = chosen.wrap(base, threat)
            random.seed(seed)
            if train:
                weight = next(defended.parameters(), data.y.float())
                data = data.to(weight.device, weight.dtype)
                if any(map(nn.parameter.is_lazy, base.parameters())):
                    call(base.eval(), data.select(data.indices[:2]))
                chosen.fit(defended.train(), data, threat, progress)
    defended.zero_grad()
    return defended.eval()
