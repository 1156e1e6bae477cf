"""Whether an arm had finished learning, told from its loss curve and from those of the arms beside it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedgap.evaluation.cases import Floats
from fedgap.evaluation.document import UnderTraining
from fedgap.evaluation.records import ArmRecord


@dataclass(frozen=True)
class _Losses:
    """The mean curve of an arm's models that ran to the end of their budget."""

    name: Literal["validation_loss", "train_loss"]
    epoch: Floats
    loss: Floats
    done: Floats
    """From 0 to 1, by the sum of learning rates. A decaying rate flattens any curve over epochs, but not over this."""
    untrained: bool
    """Whether the training loss ends about where it began."""

    def fall_since(self, done: float) -> float:
        return float(np.interp(done, self.done, np.minimum.accumulate(self.loss)) - self.loss.min())

    @property
    def is_still_falling(self) -> bool:
        """A straight line makes 20% of its fall in its last fifth, and 10% counts. So does 1% of a validation loss."""
        last = max(len(self.loss) // 5, 1)
        if self.name == "validation_loss" and self.loss[-last:].min() < 0.99 * self.loss[:-last].min():
            return True
        fall, steady = self.fall_since(0), bool((np.diff(self.loss) < 0).all())
        return self.fall_since(0.8) >= 0.1 * fall and (fall >= 0.01 * self.loss[0] or (steady and self.untrained))


def under_training(arm: ArmRecord, arms: Sequence[ArmRecord]) -> UnderTraining | None:
    if (own := _losses(arm)) is None:
        return None
    rivals = {other.name: _losses(other) for other in arms if _is_comparable(arm, other)}
    passed = {name: epoch for name, theirs in rivals.items() if theirs and (epoch := _passed_at(own, theirs))}
    if not (own.is_still_falling or passed):
        return None
    behind = min(passed, key=passed.__getitem__, default=None)
    return UnderTraining(
        curve=own.name, still_falling=own.is_still_falling, behind=behind, passed_at_epoch=passed.get(behind or "")
    )


def _is_comparable(arm: ArmRecord, other: ArmRecord) -> bool:
    """Whether their losses are on the same rows, and neither has noise that the other lacks."""
    alike = (set(arm.train_on), arm.private) == (set(other.train_on), other.private)
    return alike and other is not arm and not other.control_for and "local" not in (arm.kind, other.kind)


def _passed_at(own: _Losses, theirs: _Losses) -> float | None:
    """The epoch at which the other arm had already done better, if this one is slow and not merely worse."""
    gap, their_fall = own.loss.min() - theirs.loss.min(), max(own.loss[0], theirs.loss[0]) - theirs.loss.min()
    if own.name != theirs.name or gap < max(0.1 * their_fall, 0.02 * own.loss.min()):
        return None
    epoch = float(theirs.epoch[np.argmax(theirs.loss <= own.loss.min())])
    moving = own.fall_since(0.5) >= 0.05 * gap
    # A loss that rises is overfitting or unstable, which more training would not cure.
    stuck = own.fall_since(0) < 0.25 * their_fall and own.loss[-1] <= 1.02 * own.loss.min()
    return epoch if epoch <= 0.6 * theirs.epoch[-1] and (moving or stuck) else None


def _losses(arm: ArmRecord) -> _Losses | None:
    histories = [model.history for model in arm.models if not model.stopped and len(model.history) > 1]
    if not histories or 2 * len(histories) < len(arm.models):
        return None
    validated = [history for history in histories if all("validation_loss" in point for point in history)]
    name: Literal["validation_loss", "train_loss"] = "validation_loss" if validated else "train_loss"
    histories = [history for history in validated or histories if len(history) == len((validated or histories)[0])]

    def mean(key: str, absent: float) -> Floats:
        return np.asarray(np.mean([[point.get(key, absent) for point in history] for history in histories], axis=0))

    if not np.isfinite(loss := mean(name, np.nan)).all():
        return None
    rate = mean("lr", 1.0)
    done = np.append(0, np.cumsum(rate[1:] + rate[:-1]))
    return _Losses(name, mean("epoch", np.nan), loss, done / (done[-1] or 1), mean("divergence", 0)[-1] > 0.9)
