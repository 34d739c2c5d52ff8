# @package _global_
# The paper's STL-10 settings (Supplement B), with the augmentations of custom.yaml.
defaults: [custom, _self_]
recipe: { name: stl10, preset: stl10 }
data: { dataset: stl10, image_size: 96 }
optimizer: { name: adam, batch_size: 512, lr: 2e-4 }
scheduler: { warmup_share: 0 }
max_epochs: 500
