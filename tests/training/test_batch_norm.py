import pandas as pd
import pytest
import torch

import fedgap
from fedgap.training.batch_norm import pooled
from tests.studies import INLINE_ARMS, digest, record, table, weights, write_study

NETWORK = """
from torch import nn

def build(in_features, num_classes):
    return nn.Sequential(nn.BatchNorm1d(in_features, momentum=0.01), nn.Linear(in_features, num_classes))
"""
RECOMPUTE = {"training.recompute_batch_norm": True}


def training_rows(out):
    rows = pd.read_csv(out.parent / "rows.csv").merge(pd.read_csv(out / "split.csv"))
    return rows.query("split == 'train'")


def write(folder, frame=None, **keys):
    """BatchNorm comes first and sees the features as they are, so its true statistics are theirs."""
    frame = table() if frame is None else frame
    study = write_study(
        folder, frame.assign(a=frame["a"] - 5), model="norm_first:build", data={"standardize": False}, **keys
    )
    (folder / "norm_first.py").write_text(NETWORK)
    return study


def test_sites_statistics_combine_to_those_of_all_their_rows():
    parts = [torch.randn(rows, 3, generator=torch.manual_seed(rows)) + rows / 10 for rows in (5, 20, 40)]
    sites = [({"a.running_mean": p.mean(0), "a.running_var": p.var(0, correction=0)}, len(p)) for p in parts]
    every = torch.cat(parts)
    torch.testing.assert_close(
        pooled(sites), {"a.running_mean": every.mean(0), "a.running_var": every.var(0, correction=0)}
    )


def test_lagging_statistics_are_named_and_recomputing_gives_those_of_the_training_rows(tmp_path):
    study = write(tmp_path, training={"epochs": 6})
    lagging = fedgap.run(study, tmp_path / "kept")
    (warning,) = (text for text in lagging.warnings if text.startswith("BatchNorm"))
    assert "for fedavg" in warning and "training.recompute_batch_norm: true" in warning

    fixed = fedgap.run(study, tmp_path / "out", overrides=RECOMPUTE)
    assert not any(text.startswith("BatchNorm") for text in fixed.warnings) and not fixed.arms["unmatched"].any()
    assert (fixed.arms["log_loss"] < lagging.arms["log_loss"]).all()
    rows = training_rows(tmp_path / "out")
    for run, own in (
        ("central/seed-0", rows),
        ("fedavg/seed-0", rows),
        ("local/seed-0/west", rows.query("site == 'west'")),
    ):
        found = weights(tmp_path / "out", run)
        assert found["0.running_mean"].tolist() == pytest.approx(own[["a", "b", "c"]].mean().tolist(), abs=0.05)
        assert found["0.running_var"].tolist() == pytest.approx(own[["a", "b", "c"]].var().tolist(), rel=0.15)


def test_statistics_that_have_caught_up_are_not_named(tmp_path):
    results = fedgap.run(
        write(tmp_path, training={"epochs": 3}), tmp_path / "out", overrides={"data.standardize": True}
    )
    assert [arm["batch_norm"]["lags"] for arm in results.to_dict()["arms"].values()] == [False] * 3


@pytest.mark.parametrize("strategy", ["fedbn", "finetune"])
def test_a_site_with_a_model_of_its_own_gets_its_own_rows_statistics(tmp_path, strategy):
    study = write(tmp_path, arms={"own": INLINE_ARMS["fedavg"] | {"strategy": strategy}})
    check = fedgap.run(study, tmp_path / "kept").to_dict()["arms"]["own"]["batch_norm"]
    assert check["lags"]
    fedgap.run(study, tmp_path / "out", overrides=RECOMPUTE)
    west = training_rows(tmp_path / "out").query("site == 'west'")
    found = weights(tmp_path / "out", "own/seed-0")["@site-2/0.running_mean"]
    assert found.tolist() == pytest.approx(west[["a", "b", "c"]].mean().tolist(), abs=0.05)


def test_a_federation_of_one_site_still_equals_central_training(tmp_path):
    study = write(tmp_path, table((("north", 40),)))
    fedgap.run(study, tmp_path / "out", overrides=RECOMPUTE)
    assert digest(tmp_path / "out", "fedavg/seed-0") == digest(tmp_path / "out")
    fedgap.run(study, tmp_path / "kept")
    checks = [record(tmp_path / "kept", run)["history"]["batch_norm"] for run in ("central/seed-0", "fedavg/seed-0")]
    assert checks[0] == pytest.approx(checks[1])


@pytest.mark.slow
def test_nvflare_and_two_processes_recompute_the_same_statistics(tmp_path):
    arms = {"inline": INLINE_ARMS["fedavg"], "flare": {"kind": "federated"}, "two": {"kind": "central", "processes": 2}}
    fedgap.run(write(tmp_path, arms=arms), tmp_path / "out", overrides=RECOMPUTE)
    assert digest(tmp_path / "out", "flare/seed-0") == digest(tmp_path / "out", "inline/seed-0")
    means = [weights(tmp_path / "out", f"{arm}/seed-0")["0.running_mean"] for arm in ("two", "inline")]
    torch.testing.assert_close(*means, atol=0.05, rtol=0)
