defaults:
  - defaults
  - _self_

name: simclr
method: simclr
method_kwargs:
  proj_output_dim: 128
  temperature: 0.2
