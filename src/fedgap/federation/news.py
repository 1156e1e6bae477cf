"""What the server tells the coordinator: notices while a job runs, and an ending with what the sites told."""

from typing import Literal

from pydantic import Field, JsonValue

from fedgap.config.base import Settings
from fedgap.errors import Failure
from fedgap.evaluation.site_scores import SiteScores
from fedgap.federation.wire import SiteFacts
from fedgap.study.identity import Identity
from fedgap.study.ladder import Search
from fedgap.training.events import Event
from fedgap.training.recipe import RunSpec

ENDING_FILE = "ending.json"


class Planned(Settings):
    spec: RunSpec
    """Its folder is relative to the output folder."""
    identity: Identity
    finished: bool


class Notice(Settings):
    kind: Literal["note", "warning", "plan", "event", "away"]
    """`away`: the study goes on without `site`, which a new job could take in."""
    text: str = ""
    site: str = ""
    runs: tuple[Planned, ...] = ()
    event: Event | None = None


class Findings(Settings):
    """All that the verdict and the report are made from, besides the models."""

    facts: dict[str, SiteFacts]
    scores: dict[str, SiteScores] = Field(default_factory=dict)
    tables: dict[str, dict[str, dict[str, list[JsonValue]]]] = Field(default_factory=dict)
    """By site and model, if all sites share rows."""
    failures: dict[str, Failure]
    warnings: tuple[str, ...]
    pretrained: str | None
    searches: tuple[Search, ...] = ()


class Ending(Settings):
    how: Literal["finished", "paused", "waiting", "refused", "failed"]
    """After `paused` and `waiting`, the same order goes on from the last finished round."""
    text: str = ""
    awaited: tuple[str, ...] = ()
    """With `waiting`: the study can go on once one of these sites is back."""
    findings: Findings | None = None
