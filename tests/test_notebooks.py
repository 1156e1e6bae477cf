import pytest

import fedgap
from fedgap.data.synthetic import write_head_ct
from tests.notebooks import execute

pytestmark = pytest.mark.slow


def test_the_first_study(tmp_path):
    write_head_ct(tmp_path / "first-study/data", patients=90, slices=2, subtypes=False)  # Smaller than the demo's own.
    shown = execute("1-first-study.ipynb", tmp_path, overrides={"training.epochs": 1, "seeds": [0]})
    results = fedgap.Results.load(tmp_path / "first-study")
    assert results.to_dict()["arms"]["fedavg"]["engine"] == "nvflare"
    assert f"{results.arms.loc['fedavg', 'auroc']:.3f}" in shown
    assert "Synthetic data" in shown


def test_a_federated_run_on_the_published_heart_files(tmp_path, real_data):
    folder = next(real_data.glob("heart/**/processed.cleveland.data")).parent
    shown = execute("3-federated-run.ipynb", tmp_path, uci_folder=folder, epochs=3, seeds=[0])
    explained = fedgap.Results.load(tmp_path / "heart/out").to_dict()["explanations"]
    assert [each["arm"] for each in explained] == ["fedavg", "scaffold"]
    assert "sites_differing" in shown
    assert "bytes_sent" in shown
