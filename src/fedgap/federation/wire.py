"""Every call that the server can make of a site, and every answer. `docs/federation.md` has them as a table."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, TypeAdapter

from fedgap.config.base import Settings
from fedgap.config.study import Study
from fedgap.data.images.spec import ImageSpec
from fedgap.evaluation.site_scores import SiteScores
from fedgap.registry.card import Card

Rows = Literal["test", "validation"]


class Open(Settings):
    """Read your rows for this study, and describe them."""

    call: Literal["open"] = "open"
    study: Study
    folder: str
    """Names the study's folder at the site."""
    sites: tuple[str, ...]
    rows: Rows
    code: dict[str, str]
    """The digests of the coordinator's copies."""


class Rehearse(Settings):
    """Take one step, and send back the weights as they came. The body is a `begin` request with weights."""

    call: Literal["rehearse"] = "rehearse"
    fold: str | None


class Round(Settings):
    """The body is a request of `federated.messages`, and so is that of the answer."""

    call: Literal["round"] = "round"
    fold: str | None


class Forget(Settings):
    """This run has finished, so its checkpoints can go."""

    call: Literal["forget"] = "forget"
    identity: str


class Score(Settings):
    """Predict your rows with this model, and keep the predictions. The body is its weights."""

    call: Literal["score"] = "score"
    key: str
    card: Card


class Judge(Settings):
    call: Literal["judge"] = "judge"
    arms: dict[str, tuple[str, ...]]
    """The keys of each arm's models."""
    as_rows: bool


Call = Open | Rehearse | Round | Forget | Score | Judge
CALLS: TypeAdapter[Call] = TypeAdapter(Annotated[Call, Field(discriminator="call")])


class Sums(Settings):
    """A `Summary` of one fold's training rows."""

    rows: int
    patients: int
    count: tuple[float, ...]
    mean: tuple[float, ...]
    squares: tuple[float, ...]
    categories: dict[str, tuple[str, ...]]
    label_counts: tuple[tuple[float, float], ...]


class FoldFacts(Settings):
    fold: str | None
    roles: tuple[int, ...]
    """Those with enough patients to be used."""
    training: Sums | None


class Count(Settings):
    split: str
    rows: int
    patients: int
    prevalence: float | None


class SiteFacts(Settings):
    versions: dict[str, str]
    labels: tuple[str, ...]
    image: ImageSpec | None
    fingerprint: str
    folds: tuple[FoldFacts, ...]
    counts: tuple[Count, ...]
    findings: tuple[str, ...]
    """The kinds alone."""
    withheld: tuple[str, ...]
    """What the minimum cell size changed, as phrases."""
    min_cell: int
    shares_rows: bool


class Answer(Settings):
    error: str | None = None
    refused: bool = False
    """Whether the error lies in the study or the site's data, so that trying again would not help."""
    diverged: bool = False
    facts: SiteFacts | None = None
    scores: SiteScores | None = None
    tables: dict[str, dict[str, list[JsonValue]]] | None = None
    """Only from a site that shares rows: each model's predictions, by column."""
