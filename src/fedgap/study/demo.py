"""The demo's data and study file."""

from pathlib import Path

from fedgap.data.synthetic import write_head_ct
from fedgap.files import write_text
from fedgap.progress import log

_STUDY = """\
# SYNTHETIC head CT from three invented hospitals. It shows how fedgap works, and nothing about real patients.
name: demo
data:
  manifest: data/labels.csv
  image: path
  labels: [any]
  patient: patient_id
  exam: study_uid
  site: hospital
  split: {validation: 0.08, test: 0.7}    # a verdict needs many test patients, and they cost little time
  size: 64
  cache: data/cache
  synthetic: true
model: small_cnn
training: {epochs: 10, batch_size: 32, optimizer: adamw, lr: auto, schedule: cosine, augment: [flip]}
seeds: [0, 1, 2]
arms:
  central: {kind: central}
  local: {kind: local}
  fedavg: {kind: federated, strategy: fedavg, engine: nvflare}
comparison: {baseline: central, metric: auroc, margin: 0.02}
"""


def write_demo(folder: Path) -> Path:
    """The study file. What is already there is kept, with any changes that the user has made."""
    study = folder / "demo.yaml"
    if not (folder / "data" / "labels.csv").exists():
        log.info("Writing synthetic head CT to %s. No real patient is in it.", folder / "data")
        # The audit would rightly find that a column of subtypes gives the label away.
        write_head_ct(folder / "data", patients=500, subtypes=False)
    if not study.exists():
        write_text(study, _STUDY)
    return study
