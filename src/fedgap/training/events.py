"""What a run says while it trains."""

from collections.abc import Callable
from typing import Literal

from pydantic import Field

from fedgap.config.base import Settings


class Event(Settings):
    run: str
    kind: Literal["started", "progress", "point", "note", "warning", "alert", "finished", "failed"]
    text: str = ""
    values: dict[str, float] = Field(default_factory=dict)
    """`progress`, and a `note` of resuming: the share `done`. `point`: one point of the curves, numbered by `step`."""
    diverged: bool = False
    """With `failed`: as in `RunError`."""


Listener = Callable[[Event], None]
