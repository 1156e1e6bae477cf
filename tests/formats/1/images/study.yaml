name: small
data:
  manifest: rows.csv
  labels:
  - y
  patient: patient
  site: site
  image: path
  size: 16
  split:
    validation: 0
    test: 0.4
training:
  epochs: 4
  batch_size: 16
  lr: 0.01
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
model:
  name: small_cnn
  args:
    channels:
    - 4
    - 8
