# One study in three places. Only --target changes:
#
#   fedgap run arc/study.yaml --target vms --out out/vms      Azure ML's VMs, with the data in the cloud
#   fedgap run arc/study.yaml --target ward --out out/ward    the cluster of arc/cluster.yaml, through Azure Arc
#   fedgap run arc/study.yaml --target lab --out out/lab      the cluster of arc/plain-cluster.yaml, without Azure
name: ich
data:
  manifest: labels.csv          # found under the target's data
  image: path
  labels: [any]
  patient: patient_id
  site: hospital
  size: 224
model: resnet18
training: {epochs: 10, batch_size: 128, lr: auto, augment: [flip, affine]}
seeds: [0, 1, 2]
arms:
  central: {kind: central}      # one process for each GPU
  fedavg: {kind: federated, strategy: fedavg}
comparison: {baseline: central, metric: auroc, margin: 0.02}
targets:
  vms: {kind: azure, compute: gpu-cluster, gpus: 4, data: "azureml:ich:1"}
  ward:
    kind: arc
    compute: ward-arc
    instance_type: gpu4
    cpu_instance_type: cpu8     # checks and decodes the data
    gpus: 4
    data: /mnt/ich
    work: /mnt/work
  lab:
    kind: kubernetes
    namespace: ml
    claim: ich-data
    output_claim: runs
    image: registry.example.org/fedgap:1    # built from central/Dockerfile
    nodes: 2                    # pods of each central run
    gpus: 2                     # of each pod
    memory: 48Gi
    shm_size: 16Gi
    node_selector: {kubernetes.io/os: linux}
    export_rows: false          # whatever names a patient or file stays on the output claim
