# Table 5 of the paper: pretrain on CIFAR-10, and probe on CIFAR-100.
defaults: [defaults, _self_]
pretrained_on: cifar10
recipe: cifar100
