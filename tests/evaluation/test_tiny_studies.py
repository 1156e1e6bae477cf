import json

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from fedgap.evaluation.document import Document
from fedgap.evaluation.judge import judge
from fedgap.evaluation.metrics import metrics_for
from fedgap.evaluation.records import ArmRecord, ModelRecord
from fedgap.evaluation.report.page import report_html
from fedgap.evaluation.report.tables import tables
from tests.evaluation.studies import study

LABELS = ("any", "other")


@st.composite
def tiny_studies(draw):
    task = draw(st.sampled_from(["multilabel", "multiclass", "segmentation"]))
    random, count = np.random.default_rng(draw(st.integers(0, 999))), draw(st.integers(1, 14))
    rows = pd.DataFrame({"id": np.arange(count)})
    rows[["patient", "site", "exam", "sex"]] = random.integers([8, 2, 2, 2], size=(count, 4))
    truth = np.eye(2)[random.integers(2, size=count)]
    if task != "segmentation":
        truth[random.random(count) < draw(st.sampled_from([0, 0.3, 1]))] = np.nan

    def model(seed):
        score = np.array([[0, 1], [0.5, 0.5], [1, 0]])[random.integers(3, size=count)]
        parts = {"y": truth, "p": score, "overlap": np.minimum(truth, score)}
        columns = {f"{kind}_{label}": part[:, at] for kind, part in parts.items() for at, label in enumerate(LABELS)}
        return ModelRecord(rows.astype(str).assign(**columns), seed, thresholds={"sample": {"any": 0.5}})

    kinds = ("central", "local", "federated")
    arms = [ArmRecord(kind, tuple(map(model, range(draw(st.integers(1, 2))))), kind) for kind in kinds]
    comparison = {
        "metric": draw(st.sampled_from(metrics_for(task, LABELS))),
        "level": draw(st.sampled_from(["sample", "exam", "patient"])),
        "scope": draw(st.sampled_from(["pooled", "site_mean", "worst_site"])),
        "margin": draw(st.sampled_from([0, 0.02])),
    }
    return study(arms, LABELS, task=task, comparison=comparison, subgroups=("sex",))


def parts_of(found):
    if isinstance(found, dict):
        yield found
    for part in found.values() if isinstance(found, dict) else found if isinstance(found, list) else ():
        yield from parts_of(part)


@given(tiny_studies())
def test_every_number_lies_in_its_interval_or_is_null_with_a_reason(record):
    results = judge(record)
    document = json.loads(json.dumps(results.to_dict(), allow_nan=False))
    for entry in (part for part in parts_of(document) if "low" in part):
        value = entry.get("value", entry.get("difference"))
        if value is None:
            assert entry["reason"]
        elif entry["low"] is not None:
            assert entry["low"] - 1e-9 <= value <= entry["high"] + 1e-9
    typed = Document.model_validate(document)
    for shown in (str(results), report_html(typed, {}, tables(typed))):
        assert " nan" not in shown
