defaults:
  - defaults
  - _self_

name: lejepa
method: lejepa
method_kwargs:
  proj_output_dim: 64
  lamb: 0.05 # the weight of SIGReg
  slices: 256 # the number of random projections in SIGReg
