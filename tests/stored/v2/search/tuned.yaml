defaults:
- cdssl
- _self_
- override recipe: custom
method: cdssl
method_kwargs:
  proj_hidden_dim: 8
  proj_output_dim: 8
  mean_weights:
    acs: 3.382
    ccs: 1.759
    acf: 0.3002
    ccf: 1.207
    ads: -19.24
    cds: 45.9
    adf: -0.4225
    cdf: 1.088
backbone:
  name: small_cnn
  kwargs:
    width: 1
expander_dim: 8
data:
  train_path: images
  image_size: 16
  holdout: 0.2
  num_workers: 0
augmentations:
- rrc:
    enabled: true
    crop_min_scale: 0.2
    crop_max_scale: 1.0
  affine:
    degrees: 0
    translate: 0
  color_jitter:
    prob: 0.8
    enabled: true
    brightness: 0.4
    contrast: 0.4
    saturation: 0.2
    hue: 0.1
  grayscale:
    prob: 0.2
    enabled: true
  gaussian_blur:
    prob: 0
    enabled: true
  solarization:
    prob: 0.1
    enabled: true
  equalization:
    prob: 0
    enabled: true
  horizontal_flip:
    prob: 0.5
    enabled: true
  vertical_flip:
    prob: 0
    enabled: true
  crop_size: null
  num_crops: 2
  mean: null
  std: null
optimizer:
  batch_size: 8
  weight_decay: 0.1
  lr: 0.003985
max_epochs: 2
max_minutes: null
max_steps: null
precision: 32
probe:
  epochs: 5
accelerator: cpu
name: cdssl_tuned
