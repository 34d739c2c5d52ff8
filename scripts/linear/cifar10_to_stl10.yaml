# Table 5 of the paper: pretrain on CIFAR-10, and probe on STL-10.
defaults: [defaults, _self_]
pretrained_on: cifar10
recipe: stl10
