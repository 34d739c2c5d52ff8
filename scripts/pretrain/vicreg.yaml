defaults:
  - defaults
  - _self_

name: vicreg
method: vicreg
method_kwargs:
  sim_loss_weight: 25.0
  var_loss_weight: 25.0
  cov_loss_weight: 1.0
