defaults:
  - defaults
  - _self_

name: byol
method: byol
method_kwargs:
  proj_output_dim: 256
  teacher_rate: 0.01 # 1 minus the initial momentum of the teacher's moving average
