# @package _global_
# scikit-learn's Digits, 1,797 images of 8 x 8 pixels: needs no download and no GPU.
defaults: [fast, _self_]
recipe: { name: digits }
data: { dataset: digits, image_size: 16 }
max_minutes: null
max_epochs: 20
augmentations:
  - rrc: { enabled: true, crop_min_scale: 0.5 }
    affine: { degrees: 15 }
    color_jitter: { prob: 0.8, brightness: 0.3, contrast: 0.3 }
    num_crops: 2
