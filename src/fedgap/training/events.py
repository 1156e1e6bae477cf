"""What a run says while it trains."""

from collections.abc import Callable
from typing import Literal

from pydantic import Field

from fedgap.config.base import Settings
from fedgap.errors import Failure


class Event(Settings):
    run: str
    kind: Literal["started", "progress", "point", "note", "warning", "alert", "finished", "failed"]
    text: str = ""
    values: dict[str, float] = Field(default_factory=dict)
    """`progress`, and a `note` of resuming: the share `done`. `point`: one point of the curves, numbered by `step`."""
    site: str | None = None
    diverged: bool = False
    """With `failed`, like `site`: as in `RunError`."""

    @property
    def failure(self) -> Failure:
        return Failure(self.text, self.site, self.diverged)


Listener = Callable[[Event], None]
