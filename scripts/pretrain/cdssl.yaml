defaults:
  - defaults
  - _self_

name: cdssl
method: cdssl
method_kwargs:
  preset: ${recipe.preset} # mnist, cifar10, stl10, cifar100 (Table 6) or auto
  weights: # the weights of Eq. 25; null: the preset's weight
    acs: null
    ccs: null
    acf: null
    ccf: null
    ads: null
    cds: null
    adf: null
    cdf: null
  mean_weights: {} # as `weights`, but for means, so independent of batch size and width
  # null: the default of CDSSLLoss, see docs/loss.md
  convention: null # paper or authors
  eta: null
  kernel: null # rbf, imq or linear
  gamma: null
  random_permutation: null
  form: null # auto or paper
