import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, recall_score, roc_auc_score

from fedgap.errors import InputError
from fedgap.evaluation.judge import judge
from fedgap.evaluation.records import ArmRecord, Look, ModelRecord
from tests.evaluation.studies import SITES, arm, cohort, predicted, study, three_arms

ROWS = cohort()
ARMS = three_arms(ROWS)


def judged(*arms, **fields):
    found = judge(study(arms, **fields)).to_dict()
    return json.loads(json.dumps(found, allow_nan=False))


def auroc(table, label="any"):
    return roc_auc_score(table[f"y_{label}"], table[f"p_{label}"])


def single(name, table, **fields):
    return ArmRecord(name, (ModelRecord(table, **fields),))


@pytest.fixture(scope="module")
def results():
    return judged(*ARMS, subgroups=("sex",))


def test_an_arms_metric_is_the_mean_over_its_models_on_the_whole_test_set(results):
    for record in ARMS:
        found = results["arms"][record.name]["metrics"]["auroc"]
        assert found["value"] == pytest.approx(np.mean([auroc(model.table) for model in record.models]))
        assert found["low"] < found["value"] < found["high"]


def test_verdicts_follow_the_known_order_of_the_arms(results):
    assert [(c["arm"], c["baseline"], c["verdict"]) for c in results["comparisons"]] == [
        ("local", "central", "inferior"),
        ("fedavg", "central", "non-inferior"),
    ]
    assert results["verdict"][0].startswith("fedavg is non-inferior to central")
    assert results["complete"]


def test_corrected_intervals_are_wider_and_p_values_agree_with_intervals(results):
    for pair in results["comparisons"]:
        assert pair["adjusted_low"] < pair["low"] < pair["high"] < pair["adjusted_high"]
        assert (pair["p_value"] < 0.05) == (not pair["low"] <= 0 <= pair["high"])
        assert (pair["p_non_inferior"] < 0.025) == (pair["low"] > -0.02)


def test_samples_and_weights_are_given_for_each_seed(results):
    central, local = results["arms"]["central"], results["arms"]["local"]
    assert (central["samples_seen"], local["samples_seen"]) == (1000, 4000)
    assert central["weights_sha256"] == [model.weights_sha256 for model in ARMS[0].models]
    assert len(set(local["weights_sha256"])) == 3


def test_sites_and_subgroups_equal_scikit_learn(results):
    def mean_where(models, column, value):
        return np.mean([auroc(model.table[model.table[column] == value]) for model in models])

    central, by_site = results["arms"]["central"], [mean_where(ARMS[0].models, "site", site) for site in SITES]
    assert [central["by_site"][site]["auroc"]["value"] for site in SITES] == pytest.approx(by_site)
    assert central["site_mean"]["auroc"]["value"] == pytest.approx(np.mean(by_site))
    assert central["worst_site"]["auroc"]["value"] == pytest.approx(min(by_site))
    assert central["worst_site"]["brier"]["value"] == max(central["by_site"][s]["brier"]["value"] for s in SITES)
    assert central["by_subgroup"]["sex"]["F"]["auroc"]["value"] == pytest.approx(mean_where(ARMS[0].models, "sex", "F"))
    north = mean_where([model for model in ARMS[1].models if model.site == "north"], "site", "west")
    assert results["arms"]["local"]["site_models"]["north"]["by_site"]["west"]["value"] == pytest.approx(north)


def test_the_recovered_share_is_the_gain_over_the_gap(results):
    central, local, fedavg = (results["arms"][record.name]["headline"]["value"] for record in ARMS)
    (share,) = results["recovered"]
    assert share["value"] == pytest.approx((fedavg - local) / (central - local))
    assert share["low"] < share["value"] < share["high"]


def test_the_recovered_share_is_undefined_without_a_clear_gap():
    (share,) = judged(ARMS[0], arm("local", ROWS, "local"), ARMS[2])["recovered"]
    assert share["value"] is None
    assert "not clear of zero" in share["reason"]


def test_the_order_of_rows_and_models_changes_nothing(results):
    shuffled = [
        replace(a, models=tuple(replace(m, table=m.table.sample(frac=1, random_state=m.seed)) for m in a.models[::-1]))
        for a in ARMS
    ]
    assert judged(*shuffled, subgroups=("sex",)) == results


def test_copies_of_a_patients_slice_do_not_narrow_the_interval():
    table = predicted(ROWS)
    copies = pd.concat([table.assign(id=table["id"] + str(copy)) for copy in range(5)])
    once, often = (judged(single("a", part))["arms"]["a"]["metrics"]["auroc"] for part in (table, copies))
    assert (often["low"], often["high"]) == pytest.approx((once["low"], once["high"]))


@pytest.mark.parametrize(("level", "rule"), [("patient", "max"), ("exam", "mean")])
def test_slices_are_gathered_by_the_declared_rule(level, rule):
    table = predicted(cohort(60, slices=4)).assign(exam=["first", "first", "second", "second"] * 60)
    units = table.groupby(["patient", "exam"] if level == "exam" else "patient").agg({"y_any": "max", "p_any": rule})
    thresholds = {f"{level}_{rule}": {"any": 0.6}}
    found = judged(single("a", table, thresholds=thresholds), comparison={"level": level, "aggregate": rule})["arms"][
        "a"
    ]
    assert found["metrics"]["auroc"]["value"] == pytest.approx(auroc(units))
    assert found["metrics"]["sensitivity"]["value"] == pytest.approx(
        recall_score(units["y_any"], units["p_any"] >= 0.6)
    )
    assert found["by_level"]["sample"]["auroc"]["value"] == pytest.approx(auroc(table))


def test_slices_are_not_scored_where_only_examinations_are_labelled():
    table = predicted(cohort(60, slices=4)).assign(exam="only")
    assert list(judged(single("a", table), label_level="exam")["arms"]["a"]["by_level"]) == ["exam"]


def test_delong_is_given_only_where_each_patient_is_one_case(results):
    rows = cohort(60, slices=3)
    arms = [single(name, predicted(rows, seed=seed)) for seed, name in enumerate("ab")]
    assert judged(*arms)["comparisons"][0]["delong"] is None
    pair = results["comparisons"][0]
    assert pair["delong"]["difference"] == pytest.approx(pair["difference"])


def test_a_site_with_one_class_is_undefined_and_left_out_of_the_site_mean():
    table = predicted(ROWS.assign(y_any=ROWS["y_any"].where(ROWS["site"] != "west", 1)))
    found = judged(single("a", table), comparison={"scope": "site_mean"})
    assert found["arms"]["a"]["by_site"]["west"]["auroc"]["reason"] == "no negative cases"
    expected = np.mean([auroc(table[table["site"] == site]) for site in SITES[:3]])
    assert found["arms"]["a"]["headline"]["value"] == pytest.approx(expected)
    assert any("undefined: west" in warning for warning in found["warnings"])


def test_only_real_sites_are_strata():
    assert [judged(ARMS[0], simulated_sites=how)["settings"]["strata"] for how in (None, "iid")] == [4, 1]


def test_folds_are_joined_and_each_row_keeps_its_folds_threshold():
    table, cuts = predicted(ROWS), np.array([0.2, 0.8])
    models = [ModelRecord(table[k::2], fold=str(k), thresholds={"sample": {"any": cuts[k]}}) for k in (0, 1)]
    found = judged(ArmRecord("a", tuple(models)), design="folds")["arms"]["a"]["metrics"]
    assert found["auroc"]["value"] == pytest.approx(auroc(table))
    called = table["p_any"] >= np.tile(cuts, 120)
    assert found["sensitivity"]["value"] == pytest.approx(recall_score(table["y_any"], called))


def test_leaving_one_site_out_every_foreign_local_model_counts_equally():
    tables = {site: predicted(ROWS, skill=at, seed=at) for at, site in enumerate(SITES)}
    models = [
        ModelRecord(table[table["site"] == held], site=site, fold=held)
        for site, table in tables.items()
        for held in SITES
        if held != site
    ]
    record = ArmRecord("local", tuple(models), "local")
    found = judged(record, design="leave_one_site_out", comparison={"metric": "log_loss"})["arms"]["local"]
    every = pd.concat(model.table for model in models)
    assert found["headline"]["value"] == pytest.approx(log_loss(every["y_any"], every["p_any"]))
    assert found["site_models"]["east"]["by_site"]["east"]["value"] is None


def test_a_control_arm_splits_the_gap_and_gets_no_verdict():
    fedavg = arm("fedavg", ROWS, "federated", skill=1.2)
    found = judged(ARMS[0], fedavg, arm("mixed", ROWS, "federated", control_for="fedavg"))
    (parts,), (pair,) = found["explanations"], found["comparisons"]
    assert parts["optimisation"]["difference"] + parts["site_differences"]["difference"] == pytest.approx(
        pair["difference"]
    )
    assert parts["optimisation"]["low"] < 0 < parts["optimisation"]["high"]
    assert parts["site_differences"]["high"] < 0


def test_arms_on_fewer_sites_separate_federating_from_more_hospitals():
    two = {"train_on": SITES[:2], "unmatched": ("trains on east, north",)}
    arms = [arm("c2", ROWS, **two), arm("f2", ROWS, "federated", **two), arm("f4", ROWS, "federated")]
    found = {(c["arm"], c["baseline"]): (c["question"], bool(c["unmatched"])) for c in judged(*arms)["comparisons"]}
    assert found == {
        ("f2", "c2"): ("the cost of federating", False),
        ("f4", "c2"): ("federating more sites against pooling fewer", True),
        ("f4", "f2"): ("the benefit of more sites", True),
    }


def test_an_inconclusive_verdict_says_how_many_patients_would_settle_it():
    table = predicted(cohort(100))
    # The same scores dealt out anew within each class: equal AUROCs, but a wide interval.
    dealt = table.assign(p_any=table.groupby("y_any")["p_any"].transform(lambda scores: scores.to_numpy()[::-1]))
    found = judged(single("a", table), single("b", dealt))
    (pair,) = found["comparisons"]
    assert pair["verdict"] == "inconclusive"
    assert pair["to_settle"]["patients"] > 100
    assert f"about {pair['to_settle']['patients']:,} test patients" in found["verdict"][0]
    assert [warning.split()[:3] for warning in found["warnings"]] == [["One", "seed", "only"]]


def test_two_perfect_arms_on_few_patients_prove_nothing():
    rows = cohort(20)
    found = judged(*(single(name, predicted(rows, skill=9, seed=seed)) for seed, name in enumerate("ab")))
    perfect = found["arms"]["a"]["metrics"]["auroc"]
    assert (perfect["value"], perfect["high"]) == (1, 1)
    assert perfect["low"] < 0.9
    assert found["comparisons"][0]["verdict"] == "inconclusive"


def test_arms_with_the_same_models_differ_by_exactly_zero():
    (pair,) = judged(ARMS[0], replace(ARMS[0], name="twin"))["comparisons"]
    assert (pair["low"], pair["high"], pair["verdict"], pair["identical"]) == (0, 0, "non-inferior", True)


@pytest.mark.parametrize("failed", [{"central"}, {"fedavg"}, {"central", "fedavg"}])
def test_failed_arms_mark_the_results_incomplete(failed, tmp_path):
    arms = [replace(a, models=(), failures=("Seed 0 failed.",)) if a.name in failed else a for a in ARMS[::2]]
    results = judge(study(arms))
    results.save(tmp_path)
    assert not results.complete
    assert "No run of" in results.verdict
    assert results.comparisons.empty
    assert set(results.arms.index[results.arms["auroc"].isna()]) == failed
    for text in (str(results), results._repr_html_(), (tmp_path / "report.html").read_text()):
        assert "Incomplete" in text


def test_arms_that_lost_different_seeds_are_not_paired(results):
    lame = replace(ARMS[2], models=ARMS[2].models[:2], failures=("Seed 2 failed.",))
    assert results["comparisons"][1]["variance"]["paired_seeds"]
    assert not judged(ARMS[0], lame)["comparisons"][0]["variance"]["paired_seeds"]


def test_an_arm_still_improving_is_flagged(results):
    history = tuple({"epoch": epoch, "validation_loss": 1 / epoch} for epoch in range(1, 11))
    assert judged(single("a", predicted(ROWS), history=history))["arms"]["a"]["still_improving"]
    assert not results["arms"]["central"]["still_improving"]


def test_a_changed_margin_is_reported():
    found = judged(ARMS[0], looks=(Look("Monday", "auroc", 0.02), Look("Friday", "auroc", 0.05)))
    assert found["margin_changed"]
    assert "scored 2 times" in found["warnings"][0]
    assert "0.02, then 0.05" in found["warnings"][0]


def test_dice_is_by_patient_over_all_their_slices(tmp_path):
    table = pd.DataFrame(
        {"id": list("abcde"), "patient": list("11223"), "site": "s"}
        | {"y_bleed": [10, 0, 4, 4, 0], "p_bleed": [5, 5, 4, 4, 2], "overlap_bleed": [5, 0, 4, 4, 0]}
    )
    results = judge(study([single("a", table), single("b", table)], labels=("bleed",), task="segmentation"))
    results.save(tmp_path)
    found = results.to_dict()["arms"]["a"]["metrics"]
    assert (found["dice"]["value"], found["empty_agreement"]["value"], found["auroc"]["value"]) == (0.75, 0, None)


def test_numeric_subgroups_are_cut_and_rare_names_are_not_listed():
    table = predicted(ROWS).assign(age=(np.arange(240) % 80 + 40).astype(str), doctor=[f"Dr {n}" for n in range(240)])
    found = judged(single("a", table), subgroups=("age", "doctor"))["data"]["subgroups"]
    assert list(found["age"]) == ["40 to 59", "60 to 79", "80 to 99", "100 to 119"]
    assert list(found["doctor"]) == ["(other)"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda table: table[1:], "no prediction"),
        (lambda table: pd.concat([table, table[:1]]), "more than one"),
        (lambda table: table.assign(y_any=1 - table["y_any"]), "other labels"),
        (lambda table: table.assign(p_any=np.nan), "not finite"),
    ],
)
def test_arms_must_score_the_same_rows(spoil, cause):
    with pytest.raises(InputError, match=f"{cause}.*ROW000000"):
        judged(single("a", predicted(ROWS)), single("b", spoil(predicted(ROWS))))
