# @package _global_
# A ResNet-18 or another model on your own images: data.train_path=DIR [data.val_path=DIR] [data.image_size=N].
recipe: { name: custom, preset: auto }
optimizer: { name: muon, batch_size: 256, lr: 5e-3 }
scheduler: { warmup_share: 0.05 }
max_epochs: 100
augmentations:
  - rrc: { enabled: true, crop_min_scale: 0.2 }
    color_jitter: { prob: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1 }
    grayscale: { prob: 0.2 }
    solarization: { prob: 0.1 }
    horizontal_flip: { prob: 0.5 }
    crop_size: null # pixels, or a fraction of data.image_size
    num_crops: 2
