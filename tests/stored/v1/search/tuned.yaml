defaults:
- cdssl
- _self_
- override recipe: custom
name: cdssl_tuned
backbone:
  name: small_cnn
  kwargs:
    width: 1
probe:
  epochs: 5
optimizer:
  batch_size: 8
  lr: 0.001
expander_dim: 8
max_epochs: 2
data:
  num_workers: 0
  train_path: pictures
  holdout: 0.2
accelerator: cpu
precision: 32
method_kwargs:
  proj_output_dim: 8
  weights:
    acs: 0.1429
    ccs: 0.25
    acf: 0.2857
    ccf: 0.625
    ads: -175.0
    cds: 700.0
    adf: -0.0
    cdf: 0.0
  form: auto
