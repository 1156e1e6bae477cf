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
  lr: auto
seeds:
- 0
arms:
  fedavg:
    kind: federated
    engine: inline
comparison:
  resamples: 100
runtime:
  tracking: false
  threads: 1
