# The paper's 20-epoch linear probe. The backbone and its preprocessing come from the checkpoint.
defaults:
  - _self_
  - linear_host
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

hydra:
  output_subdir: null
  run:
    dir: .

pretrained_feature_extractor: null
pretrained_on: null # if set, reject a checkpoint that was pretrained on another dataset
recipe: null # the dataset to probe on; null: the checkpoint's pretraining data
data: # null: the recipe's value
  dataset: null
  train_path: null
  val_path: null
  num_workers: null
max_epochs: 20
accelerator: auto
output_dir: null
