"""`--explain`, and the steps in sequence that it rests on."""

import pytest

import fedgap
from tests.studies import INLINE_ARMS, digest, table, write_study

ARMS = {name: INLINE_ARMS[name] for name in ("central", "fedavg")}
CAUSES = ["untuned_recipe", "fewer_steps", "averaging", "sites_differing"]


def test_steps_in_sequence_are_the_sites_mean_unless_they_take_turns(tmp_path):
    """The sites train on 52, 30 and 22 rows, which are 4, 2 and 2 batches; pooled they are 7."""
    arms = INLINE_ARMS | {
        "cyclic": ARMS["fedavg"] | {"strategy": "cyclic"},
        "even": ARMS["fedavg"] | {"weighting": "even"},
    }
    found = fedgap.run(write_study(tmp_path, arms=arms, training={"epochs": 6}), tmp_path / "out").to_dict()["arms"]
    steps = {name: (arm["cost"]["steps"], arm["cost"]["steps_in_sequence"]) for name, arm in found.items()}
    assert steps == {"central": (42, 42), "local": (48, 18), "fedavg": (48, 18), "cyclic": (48, 48), "even": (48, 16)}


def test_a_gap_that_comes_of_a_low_rate_is_put_down_to_the_recipe(tmp_path):
    frame = table([(f"site-{number}", 100) for number in range(6)], rows=1)
    study = write_study(tmp_path, frame, arms=ARMS, training={"lr": 0.003, "epochs": 8}, seeds=[0, 1, 2])
    results = fedgap.run(study, tmp_path / "out", explain=True)
    found = results.to_dict()

    (parts,), (pair,) = found["explanations"], found["comparisons"]
    assert list(parts["causes"]) == CAUSES
    assert sum(cause["difference"] for cause in parts["causes"].values()) == pytest.approx(pair["difference"])
    assert all(cause["low"] < cause["difference"] < cause["high"] for cause in parts["causes"].values())
    assert parts["causes"]["untuned_recipe"]["difference"] == pytest.approx(pair["difference"], rel=0.2)
    assert " ".join(str(results).split()).endswith("most likely to close the gap: set `training.lr: auto`.")
    assert any(warning.startswith("fedavg is under-trained") for warning in results.warnings)
    sequence = {name: arm["cost"]["steps_in_sequence"] for name, arm in found["arms"].items()}
    assert sequence["fedavg-fewer-steps"] == sequence["fedavg"] < sequence["central"]

    tuned = fedgap.run(study, tmp_path / "tuned", overrides={"training.lr": "auto"}).comparisons["difference"][0]
    assert pair["difference"] - tuned == pytest.approx(parts["causes"]["untuned_recipe"]["difference"])


def test_a_tuned_study_is_explained_later_without_another_search_or_run_of_its_own_arms(tmp_path, capsys):
    study = write_study(tmp_path, arms=ARMS, training={"lr": "auto"})
    fedgap.run(study, tmp_path / "out")
    before = digest(tmp_path / "out", "fedavg/seed-0"), capsys.readouterr()
    found = fedgap.run(study, tmp_path / "out", explain=True).to_dict()

    said = capsys.readouterr().err
    assert "Reusing 2 of 4 runs" in said and "at rate" not in said
    assert digest(tmp_path / "out", "fedavg/seed-0") == before[0]
    assert found["explanations"][0]["causes"]["untuned_recipe"] == {"difference": 0, "low": 0, "high": 0}
    rates = {name: arm["learning"]["lr"]["mean"][0] for name, arm in found["arms"].items()}
    assert rates["fedavg-reshuffled"] == rates["fedavg-fewer-steps"] == rates["fedavg"]


def test_the_study_that_an_explained_run_wrote_can_be_explained_again(tmp_path, capsys):
    first = fedgap.run(write_study(tmp_path, arms=ARMS), tmp_path / "out", explain=True)
    again = fedgap.run(tmp_path / "out/study.yaml", tmp_path / "out", explain=True)
    assert "Reusing 7 of 7 runs" in capsys.readouterr().err
    assert again.to_dict()["explanations"] == first.to_dict()["explanations"]
