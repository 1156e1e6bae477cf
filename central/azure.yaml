# The same study on Azure ML's VMs. Upload the data once, test the target, then run:
#
#   fedgap azure upload /data/ich --name ich
#   fedgap azure check central/azure.yaml
#   fedgap run central/azure.yaml --target vms --out out/azure
#   fedgap sweep central/azure.yaml --target vms --out out/azure-sweep
name: ich
data:
  manifest: labels.csv          # found under the target's data
  image: path
  labels: [any, epidural, intraparenchymal, intraventricular, subarachnoid, subdural]
  patient: patient_id
  exam: study_uid
  site: hospital
  size: 224
model: resnet18
training: {epochs: 10, batch_size: 128, lr: auto, augment: [flip, affine]}
seeds: [0, 1, 2]
arms:
  central: {kind: central}      # one process for each GPU
  fedavg: {kind: federated, strategy: fedavg}
comparison: {baseline: central, metric: auroc, margin: 0.02}
sweep:
  space:
    training.lr: {log_uniform: [0.00001, 0.003]}
  trials: 8
  concurrency: 2
  early_termination: median
targets:
  vms:
    kind: azure
    compute: gpu-cluster
    cluster: {size: Standard_NC64as_T4_v3, max_nodes: 2, priority: low_priority}    # created if missing
    cpu_compute: serverless     # checks and decodes the data
    gpus: 4
    shm_size: 16g
    data: azureml:ich@latest
    max_jobs: 2
    max_hours: 12
  serverless:
    kind: azure
    compute: serverless
    instance_type: Standard_NC24ads_A100_v4
    gpus: 1
    data: azureml:ich@latest
