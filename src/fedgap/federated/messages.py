"""Everything that passes between the server and a site."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, Literal, Protocol, TypeVar

import torch
from safetensors.torch import load, save

from fedgap.config.arms import FederatedArm
from fedgap.config.base import Settings
from fedgap.config.privacy import Guarantee
from fedgap.errors import RunError
from fedgap.models.weights import Weights, copy_of, prefixed, under
from fedgap.tasks.task import Floats
from fedgap.training.recipe import NormCheck, Recipe

Action = Literal["begin", "restore", "train", "validate", "recompute", "measure", "save", "finish"]


class Request(Settings):
    action: Action
    round: int = 0
    best_round: int = 0
    """The finished round whose weights the run would keep if it ended now."""
    recipe: Recipe | None = None
    """With `begin`."""
    arm: FederatedArm | None = None
    """With `begin`."""


class Reply(Settings):
    error: str | None = None
    diverged: bool = False
    """With `error`: as in `RunError`."""
    rows: int = 0
    """Training rows; with `validate`, validation rows."""
    validation_rows: int = 0
    passes: float = 1.0
    """With `begin`: over the site's rows in one round."""
    trainable: tuple[str, ...] = ()
    kept_at_site: tuple[str, ...] = ()
    """With `begin`, like `trainable`: names of tensors."""
    saved_rounds: tuple[int, ...] = ()
    device: str = ""
    warnings: tuple[str, ...] = ()
    samples: int = 0
    steps: int = 0
    loss: float | None = 0.0
    """Summed over rows; with `measure`, their mean. None if it is not finite."""
    first_loss: float = 0.0
    lr: float = 0.0
    privacy: Guarantee | None = None
    batch_norm: NormCheck | None = None
    """With `finish`, from a site that ends with a model of its own."""


Header = TypeVar("Header", Request, Reply)


@dataclass(frozen=True)
class Message(Generic[Header]):
    header: Header
    weights: Weights = field(default_factory=dict)
    """Empty in a request when the site already has them."""
    counts: Mapping[str, Floats] = field(default_factory=dict)
    extras: Weights = field(default_factory=dict)
    """A strategy's own tensors, such as SCAFFOLD's control variates. Or BatchNorm's recomputed statistics."""

    def to_bytes(self) -> bytes:
        header = torch.frombuffer(bytearray(self.header.model_dump_json().encode()), dtype=torch.uint8)
        counts = {name: torch.tensor(values) for name, values in self.counts.items()}
        tensors = prefixed("weights", self.weights) | prefixed("extras", copy_of(self.extras))
        return save({"header": header} | tensors | prefixed("counts", counts))


def from_bytes(content: bytes, header: type[Header]) -> Message[Header]:
    tensors = load(content)
    counts = {name: tensor.numpy() for name, tensor in under("counts", tensors).items()}
    parsed = header.model_validate_json(tensors["header"].numpy().tobytes())
    return Message(parsed, under("weights", tensors), counts, under("extras", tensors))


class Federation(Protocol):
    """An engine: it carries requests to sites and their replies back."""

    engine: str

    def exchange(self, request: Message[Request], sites: tuple[str, ...]) -> Iterator[tuple[str, Message[Reply]]]:
        """Replies come in the order of `sites`, whichever site answers first. A site may be left out."""


class SiteFailed(RunError):
    def __init__(self, site: str, cause: str, diverged: bool = False) -> None:
        super().__init__(f"site {site!r} failed: {cause}", diverged)
        self.site = site
