"""What an arm's records say of its training: cost, weights, learning curves, and whether it had finished learning."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedgap.evaluation.document import Curve, NormLag, Thresholds, Training, Work
from fedgap.evaluation.privacy import privacy_facts
from fedgap.evaluation.records import ArmRecord, ModelRecord
from fedgap.evaluation.under_training import under_training


def training_facts(arm: ArmRecord, arms: Sequence[ArmRecord]) -> Training:
    seeds = sorted({model.seed for model in arm.models})
    models = sorted(arm.models, key=lambda model: (model.seed, model.site or "", model.fold or ""))
    cost, under_trained = _work(arm, len(seeds)), under_training(arm, arms)
    return Training(
        kind=arm.kind,
        strategy=arm.strategy,
        engine=arm.engine,
        description=arm.description,
        seeds=seeds,
        samples_seen=cost and cost.samples,
        weights_sha256=[_digest([model for model in models if model.seed == seed]) for seed in seeds],
        cost=cost,
        models=[model.reference for model in models if model.reference],
        unmatched=list(arm.unmatched),
        privacy=privacy_facts(models),
        train_on=list(arm.train_on),
        control_for=arm.control_for,
        failures=list(arm.failures),
        alerts=list(dict.fromkeys(alert for model in models for alert in model.alerts)),
        stopped=list(dict.fromkeys(model.stopped for model in models if model.stopped)),
        kept_epochs=[_finite(model.best_epoch) for model in models if model.best_epoch is not None],
        still_improving=under_trained is not None,
        under_trained=under_trained,
        lr=arm.lr,
        search=list(arm.searches),
        batch_norm=_norm_lag(models),
        thresholds=[
            Thresholds(
                seed=model.seed,
                site=model.site,
                fold=model.fold,
                values={key: {k: _finite(v) for k, v in fixed.items()} for key, fixed in model.thresholds.items()},
            )
            for model in models
            if model.thresholds
        ],
        learning=_learning(models),
    )


def _work(arm: ArmRecord, seeds: int) -> Work | None:
    costs = [model.cost for model in arm.models if model.cost]
    if not costs or len(costs) < len(arm.models):
        return None
    counts = [cost.steps_in_sequence if arm.kind == "federated" else cost.steps for cost in costs]
    in_sequence = None
    if len(known := [count for count in counts if count is not None]) == len(counts):
        # A local arm's sites train side by side too, and count by their rows as in an average of weights.
        rows = [max(cost.samples, 1) if arm.kind == "local" else 1 for cost in costs]
        in_sequence = round(np.average(known, weights=rows) * len({model.fold for model in arm.models}))
    return Work(
        samples=round(sum(cost.samples for cost in costs) / seeds),
        steps=round(sum(cost.steps for cost in costs) / seeds),
        seconds=sum(cost.seconds for cost in costs) / seeds,
        bytes_sent=round(sum(cost.bytes_sent for cost in costs) / seeds),
        steps_in_sequence=in_sequence,
    )


def _norm_lag(models: Sequence[ModelRecord]) -> NormLag | None:
    if not (checks := [model.batch_norm for model in models if model.batch_norm]):
        return None
    kept, recomputed = np.mean(checks, axis=0).tolist()
    return NormLag(kept=kept, recomputed=recomputed, lags=kept - recomputed > max(0.1 * kept, 0.03))


def _digest(parts: Sequence[ModelRecord]) -> str | None:
    hashes = [model.weights_sha256 or "" for model in parts]
    if not all(hashes):
        return None
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()


def _learning(models: Sequence[ModelRecord]) -> dict[str, Curve]:
    """Each recorded quantity by epoch: the mean over models, and their range."""
    points = pd.DataFrame([dict(point) for model in models for point in model.history])
    if "epoch" not in points:
        return {}
    points = points.select_dtypes("number").replace([np.inf, -np.inf], np.nan)
    found = {}
    for key in points.columns.drop(["epoch", "round"], errors="ignore"):
        curve = points.dropna(subset=key).groupby("epoch")[key].agg(["mean", "min", "max"]).reset_index()
        if len(curve):
            found[str(key)] = Curve.model_validate(curve.astype(float).round(6).to_dict("list"))
    return found


def _finite(number: float) -> float | None:
    return float(number) if math.isfinite(number) else None
