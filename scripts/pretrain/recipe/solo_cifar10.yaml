# @package _global_
# The settings of solo-learn's scripts/pretrain/cifar/vicreg.yaml, applied to every method. Its
# augmentations are those of custom.yaml. Table 6 assumes another batch size and width, so CDSSL
# uses the preset auto.
defaults: [custom, _self_]
recipe: { name: solo_cifar10, preset: auto }
data: { dataset: cifar10, image_size: 32 }
expander_dim: 2048
optimizer:
  name: lars
  batch_size: 256
  lr: 0.3
  classifier_lr: 0.1
  weight_decay: 1e-4
  kwargs: { clip_lr: true, eta: 0.02, exclude_bias_n_norm: true }
scheduler: { warmup_epochs: 10, warmup_start_lr: 3e-5 }
max_epochs: 1000
