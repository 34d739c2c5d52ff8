# @package _global_
# The paper's CIFAR-10 settings (Supplement B), with the augmentations of custom.yaml.
defaults: [custom, _self_]
recipe: { name: cifar10, preset: cifar10 }
data: { dataset: cifar10, image_size: 32 }
optimizer: { name: adam, batch_size: 512, lr: 2e-4 }
scheduler: { warmup_share: 0 }
max_epochs: 500
