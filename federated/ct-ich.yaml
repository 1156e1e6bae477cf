# Real head CT from one hospital, dealt out to SIMULATED sites: CT-ICH 1.0.0 (Hssayeni, Croock, Salman, Al-khafaji,
# Yahya and Ghoraani, 2020; CC BY 4.0), labelled by two radiologists.
#
# Download version 1.0.0 from PhysioNet (https://doi.org/10.13026/w8q8-ky94) and unpack it into data/ct-ich. Then:
#   fedgap init data/ct-ich --out data/ct-ich/study.yaml
#   fedgap run federated/ct-ich.yaml --out out/ct-ich
name: ct-ich
data:
  manifest: ../data/ct-ich/ct-ich.csv
  image: path
  labels: [any]
  patient: patient_id
  site: {simulate: iid, count: 3}
  # Too few patients to spare any for validation, so each run keeps its last weights. Each fold tries learning rates on
  # some of its own training patients.
  split: {folds: 5, validation: 0}
  size: 128
model: {name: resnet18, pretrained: timm/resnet18.a1_in1k}
training: {epochs: 5, batch_size: 16, optimizer: adamw, lr: auto, schedule: cosine, warmup: 0.1, augment: [flip]}
seeds: [0, 1, 2]
comparison: {baseline: central, metric: auroc, margin: 0.02}
