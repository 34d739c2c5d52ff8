# The keys that all methods share, and their defaults, in solo-learn's schema. A recipe overrides
# them for a dataset and adds `augmentations`. A method's file adds `name`, `method` and its options.
defaults:
  - _self_
  - host
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

hydra: # do not write Hydra's own output files
  output_subdir: null
  run:
    dir: .

seed: 0
output_dir: null # null: <checkpoint.dir>/<name>-<recipe>-<hash of the settings and images>
recipe:
  name: custom
  preset: auto # the preset of CDSSL loss weights for this dataset

backbone:
  name: resnet18 # fast_cnn, small_cnn, mnist_cnn, any timm model, or weights that name their model
  weights: null # initial weights: a hub name, a safetensors file, an export or a checkpoint
  kwargs: {} # passed to the model's constructor
  small_stem: null # solo-learn's CIFAR stem for a new ResNet; null: for images up to 64 px
adapt: # with pretrained weights, the defaults in adapt/ also apply
  enabled: null # null: true if the weights are pretrained
  trained_share: 0.5 # the fraction of the network that is trained, from the last layer backward
  freeze_batchnorm: true # do not update BatchNorm's running statistics
  relative_lr: true # each tensor's learning rate is optimizer.lr times its RMS
  blend: null # interpolates from the initial (0) to the trained (1) weights; null: selected
teacher: null # weights to distill, in any form that backbone.weights takes
distillation:
  teacher_size: null # null: the published size; above 256 px, the student's, at most 168
  online: null # whether the teacher embeds each crop; null: on a GPU, or from max_minutes=30
  keep_projection: null # true: the encoder's embeddings lie in the teacher's space
  cache_dir: null # for the teacher's embeddings; null: <checkpoint.dir>/teacher-embeddings
head: true # false: no projection head; the loss is computed on the backbone's features
expander_dim: 1024 # the width of the projection head
method_kwargs:
  proj_hidden_dim: ${expander_dim}
  proj_output_dim: ${expander_dim}
  backbone_weight: null # the weight of the loss on backbone features; null: 1 for auto, else 0

data:
  dataset: custom # digits, mnist, cifar10, cifar100, stl10; imagenet100 and custom read your files
  train_path: null # a directory, or a .csv, .npy or .npz file
  val_path: null # labeled test images; null: held out from train_path
  format: image_folder
  image_size: null # null: the median shorter edge of your images, within image_size_range
  image_size_range: [16, 224]
  value_range: null # [black, white] of images that are not 8-bit; null: estimated from the images
  layout: null # channels_first or channels_last, for arrays and tensors whose shape fits both
  labels_path: null # a CSV file with a file column and a label column; null: the subdirectories
  file_column: null # the CSV column of file names; null: detected
  label_column: null # the CSV column of labels; null: detected
  group_column: null # the CSV column, such as a patient ID, whose groups each stay in one split
  group_level: null # or the directory level that names the group: 2 for <class>/<patient>/<file>
  no_labels: false
  fraction: null # train on this fraction of the images
  holdout: 0.1 # the fraction in the validation split, and in the test split without val_path
  holdout_by: group # content in a run of format 2, position in one of format 1
  evaluate_on: test # or holdout: evaluate on the validation split, as `tune` does
  skip_corrupt: false
  memory_gb: 4 # the size limit of the decoded-image cache; larger datasets are streamed
  num_workers: null # null: one for each core, up to 32

optimizer:
  name: adam # adamw, sgd, lars, muon
  batch_size: 512 # per device
  lr: 2e-4 # the effective rate: not scaled by the batch size or the device count
  classifier_lr: 1e-3 # the learning rate of the online linear probe
  weight_decay: null # null: 0.1 for muon, else 1e-6
  kwargs: {}
scheduler:
  name: warmup_cosine # step, none
  warmup_epochs: null # null: the fraction warmup_share of the run
  warmup_share: 0
  warmup_start_lr: 0
  min_lr: 0
  lr_decay_steps: null # epochs, for `step`

probe:
  enabled: true # evaluate the trained and the initial encoder at the end
  epochs: 20
  extended: false # also the MLP probe and the correlations of Table 3
knn_eval:
  enabled: false # also evaluate kNN up to 10 times during training
  k: 20

checkpoint:
  enabled: true # false: save only at the end
  dir: outputs
  frequency: 1 # in epochs
  min_seconds: null # the minimum interval between checkpoints; null: 20 on a GPU, else 0
  keep_prev: false
auto_resume:
  enabled: true
resume_from_checkpoint: null
continue_from: null # a finished run's checkpoint, to train longer
tensorboard:
  enabled: false
wandb:
  enabled: false
  project: cdssl
  entity: null
  offline: false
performance:
  disable_channel_last: false
  compile: false # fuse kernels with torch.compile
  cuda_graph: false # on CUDA, replay the whole training step as one graph

# The first limit reached ends the run. Setting one clears the defaults of the other two.
max_epochs: 500
max_minutes: null # wall-clock training time; the schedule follows the clock
max_steps: null

# These keys follow Lightning's names and meanings.
limit_train_batches: null
accumulate_grad_batches: 1
accelerator: auto
devices: 1
num_nodes: 1
precision: auto # mixed on a GPU, and on a CPU with bfloat16 instructions
sync_batchnorm: true
gradient_clip_val: null
enable_progress_bar: true
