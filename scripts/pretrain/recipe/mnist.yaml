# @package _global_
# The paper's MNIST settings (Supplement B), with the CNN and the augmentations of the authors' code.
recipe: { name: mnist, preset: mnist }
backbone: { name: mnist_cnn }
data: { dataset: mnist, image_size: 28 }
max_epochs: 100
augmentations:
  - affine: { degrees: 20, translate: 0.2 }
    color_jitter: { prob: 1.0, brightness: 0.2, contrast: 0.2 }
    num_crops: 2
