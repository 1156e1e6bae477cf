"""From an interval to a verdict and its p-values."""

import math
from collections.abc import Sequence

from fedgap.evaluation.document import Verdict
from fedgap.evaluation.intervals import Estimate, difference_interval, spread


def verdict(low: float, high: float, margin: float, higher_is_better: bool) -> Verdict:
    if not higher_is_better:
        low, high = -high, -low
    if low > 0:
        return "superior"
    if low > -margin:
        return "non-inferior"
    return "inferior" if high < -margin else "inconclusive"


def p_value(arm: Estimate, baseline: Estimate, null: float) -> float:
    """Two-sided: the level at which the interval just reaches `null`. So a p-value never contradicts its interval."""
    known = spread((1, arm), (-1, baseline))
    inside, outside = math.log(1e-12), 0.0
    for _ in range(24):
        middle = (inside + outside) / 2
        low, high = difference_interval(arm, baseline, math.exp(middle), known) or (null, null)
        inside, outside = (middle, outside) if low <= null <= high else (inside, middle)
    return float(f"{math.exp(outside):.4g}")


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Holm's step-down adjustment. A test without a p-value still counts among the family."""
    adjusted, highest = list(p_values), 0.0
    known = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    for rank, (p, index) in enumerate(known):
        adjusted[index] = highest = min(max(highest, (len(p_values) - rank) * p), 1.0)
    return adjusted
