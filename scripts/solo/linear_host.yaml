# Replaces scripts/linear/linear_host.yaml inside solo-learn, whose probe trains on
# augmented images and therefore needs its own optimizer settings.
hydra:
  sweep:
    dir: trained_models/sweeps
    subdir: .

name: linear
optimizer:
  name: sgd
  batch_size: 256
  lr: 0.1 # the effective rate: not scaled by the batch size or the device count
  weight_decay: 0
scheduler:
  name: warmup_cosine
  warmup_epochs: 0
devices: 1
num_nodes: 1
precision: auto
max_steps: null
limit_train_batches: null
wandb:
  enabled: false

# As in host.yaml, reading either resolver translates the config.
checkpoint:
  enabled: false
  dir: trained_models
  frequency: ${cdssl.linear:1}
auto_resume:
  enabled: false
  max_hours: ${cdssl.linear:36}
