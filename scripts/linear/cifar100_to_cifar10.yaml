# Table 5 of the paper: pretrain on CIFAR-100, and probe on CIFAR-10.
defaults: [defaults, _self_]
pretrained_on: cifar100
recipe: cifar10
