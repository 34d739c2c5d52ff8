defaults:
  - defaults
  - _self_

name: barlow_twins
method: barlow_twins
method_kwargs:
  lamb: 0.0051
  scale_loss: 0.1
