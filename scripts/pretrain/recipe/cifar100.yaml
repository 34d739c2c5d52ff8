# @package _global_
# The paper's CIFAR-100 settings (Supplement B), with the augmentations of custom.yaml.
defaults: [custom, _self_]
recipe: { name: cifar100, preset: cifar100 }
data: { dataset: cifar100, image_size: 32 }
optimizer: { name: adam, batch_size: 512, lr: 2e-4 }
scheduler: { warmup_share: 0 }
max_epochs: 500
