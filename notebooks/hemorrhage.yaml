# The study of notebooks 2, 4 and 5: central training on head CT. `fedgap init` writes one for your own manifest.
name: ich
data:
  manifest: labels.csv          # on a target, it is found under that target's data
  image: path
  labels: [any]
  patient: patient_id
  exam: study_uid
  site: hospital
  size: 224
model: resnet18
training: {epochs: 10, batch_size: 64, lr: auto, augment: [flip]}
seeds: [0]
arms:
  central: {kind: central}
