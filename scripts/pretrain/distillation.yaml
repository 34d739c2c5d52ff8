defaults:
  - defaults
  - _self_

name: distillation
method: distillation
method_kwargs:
  loss: cdssl # cosine: a cosine loss through the head; kl: that, and KL on the backbone
  correlation_weight: 2 # the mean weight of ccs and of ccf, through the head
  backbone_weight: 1 # the weight of HSIC, or of KL, on the backbone's features
  gamma: 0.3 # of HSIC's RBF kernel
  temperature: 0.1 # of KL's softmax
