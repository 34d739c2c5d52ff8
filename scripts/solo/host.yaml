# Replaces scripts/pretrain/host.yaml inside solo-learn.
defaults:
  - recipe: cifar10

hydra:
  sweep:
    dir: trained_models/sweeps
    subdir: .

strategy: auto # solo-learn's key; the translation selects DDP for more than one device

# solo-learn reads one of these two keys first. Their resolver translates the whole config to
# solo-learn's conventions (cdssl_plugin/solo/translate.py), and then returns its argument.
checkpoint:
  dir: trained_models
  frequency: ${cdssl.pretrain:1}
auto_resume:
  max_hours: ${cdssl.pretrain:1000000}
