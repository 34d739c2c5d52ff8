# @package _global_
# MNIST in three minutes of training, with augmentations that suit digits.
defaults: [fast, _self_]
recipe: { name: mnist_fast }
data: { dataset: mnist, image_size: 28 }
max_minutes: 3
augmentations:
  - rrc: { enabled: true, crop_min_scale: 0.4 }
    affine: { degrees: 15 }
    color_jitter: { prob: 0.8, brightness: 0.3, contrast: 0.3 }
    crop_size: 0.72
    num_crops: 2
