# The strategies side by side on four real hospitals. heart.yaml says how to get the data.
#   fedgap run federated/strategies.yaml --out out/strategies
# FedBN is absent because a linear model has no BatchNorm. Remove `engine: inline` to train through NVFlare.
name: strategies
data:
  manifest: ../data/heart/heart.csv
  features: [age, sex, trestbps, chol, fbs, thalach, exang, oldpeak, cp_2, cp_3, cp_4, restecg_1, restecg_2]
  labels: [disease]
  patient: patient
  site: hospital
  split: split
model: linear
training: {epochs: 30, batch_size: 16, optimizer: sgd, lr: auto}    # SCAFFOLD needs plain SGD
seeds: [0, 1, 2]
arms:
  central: {kind: central}
  local: {kind: local}
  fedavg: &federated {kind: federated, engine: inline}
  fedprox: {<<: *federated, strategy: fedprox, options: {mu: 0.1}}
  fedopt: {<<: *federated, strategy: fedopt}
  fedadam: {<<: *federated, strategy: fedadam, options: {server_lr: 0.03}}
  scaffold: {<<: *federated, strategy: scaffold}
  cyclic: {<<: *federated, strategy: cyclic, options: {order: shuffled}}
  # The report marks these three as unmatched: more passes, other inputs, fewer passes.
  finetune: {<<: *federated, strategy: finetune, options: {epochs: 2}}
  by-site: {<<: *federated, normalization: site}
  half-the-sites: {<<: *federated, participation: 0.5}
comparison: {baseline: central, metric: auroc, margin: 0.02}
