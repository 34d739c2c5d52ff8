# @package _global_
# A small encoder that learns a teacher's neighborhoods on your photos: data.train_path=DIR.
# The optimizer is for an untrained student. adapt/distillation.yaml replaces it for a pretrained one.
recipe: { name: distill, preset: auto }
backbone: { name: mobilenetv3_large_100.ra_in1k }
teacher: vit_small_patch14_dinov2.lvd142m
data: { image_size_range: [64, 192] }
optimizer: { name: muon, batch_size: 32, lr: 5e-3 }
scheduler: { warmup_share: 0.1 }
checkpoint: { min_seconds: 20 }
max_minutes: 2.5
max_epochs: 100
augmentations:
  - rrc: { enabled: true, crop_min_scale: 0.4 }
    horizontal_flip: { prob: 0.5 }
    num_crops: 1
