# @package _global_
# solo-learn uses the same settings for CIFAR-100 as for CIFAR-10.
defaults: [solo_cifar10, _self_]
recipe: { name: solo_cifar100 }
data: { dataset: cifar100 }
