# Table 5 of the paper: pretrain on MNIST, and probe on Digits.
defaults: [defaults, _self_]
pretrained_on: mnist
recipe: digits
