# Defaults for pretrained weights. They replace the recipe's values, but not the user's overrides.
recipe: { preset: auto }
head: false
data: { image_size: null, image_size_range: [64, 224] }
optimizer: { name: adam, batch_size: 128, lr: 1e-2 }
scheduler: { name: warmup_cosine, warmup_epochs: null, warmup_share: 0.1 }
max_minutes: 3
max_epochs: 10
augmentations:
  - rrc: { enabled: true, crop_min_scale: 0.4 }
    color_jitter: { prob: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1 }
    grayscale: { prob: 0.2 }
    num_crops: 2
