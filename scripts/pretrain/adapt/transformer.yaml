# Applied after adapt/defaults.yaml if the network has no BatchNorm layers.
adapt: { trained_share: 0.33, freeze_batchnorm: false }
data: { image_size_range: [56, 224] }
optimizer: { batch_size: 64, lr: 1e-3 }
