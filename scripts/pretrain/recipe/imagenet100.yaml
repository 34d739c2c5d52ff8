# @package _global_
# ImageNet-100 with one directory for each class. The paper has no settings for it.
recipe: { name: imagenet100, preset: auto }
data:
  dataset: imagenet100
  train_path: datasets/imagenet-100/train
  val_path: datasets/imagenet-100/val
  image_size: 224
expander_dim: 2048
optimizer: { name: muon, batch_size: 256, lr: 5e-3 }
scheduler: { warmup_epochs: 10 }
max_epochs: 400
augmentations:
  - rrc: { enabled: true, crop_min_scale: 0.08 }
    color_jitter: { prob: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1 }
    grayscale: { prob: 0.2 }
    gaussian_blur: { prob: 0.5 }
    solarization: { prob: 0.1 }
    horizontal_flip: { prob: 0.5 }
    num_crops: 2
