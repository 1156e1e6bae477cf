name: small
data:
  manifest: rows.csv
  labels:
  - y
  patient: patient
  site: site
  features:
  - a
  - b
  - c
  id: id
training:
  epochs: 3
  batch_size: 16
  lr: 0.05
seeds:
- 0
arms:
  central:
    kind: central
comparison:
  resamples: 100
runtime:
  tracking: false
  threads: 1
targets:
  far:
    kind: azure
    compute: far-away
    data: azureml:rows:1
    max_jobs: 2
sweep:
  space:
    training.lr:
    - 0.01
    - 0.1
  trials: 2
