# @package _global_
# Trains in minutes on a CPU, on any images: data.train_path=DIR, or data.dataset=NAME.
recipe: { name: fast, preset: auto }
backbone: { name: fast_cnn }
expander_dim: 256
data: { image_size_range: [16, 32] }
optimizer: { name: muon, batch_size: 128, lr: 0.02 }
scheduler: { warmup_share: 0.05 }
checkpoint: { min_seconds: 10 }
max_minutes: 5
max_epochs: 300
augmentations:
  - rrc: { enabled: true, crop_min_scale: 0.3, crop_max_scale: 0.9 }
    affine: { degrees: 10 }
    color_jitter: { prob: 0.8, brightness: 0.3, contrast: 0.3, saturation: 0.2, hue: 0.05 }
    grayscale: { prob: 0.1 }
    crop_size: 0.75
    num_crops: 2
