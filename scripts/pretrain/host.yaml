# Settings for the native backend. Inside solo-learn, scripts/solo/host.yaml replaces them.
defaults:
  - recipe: digits

hydra:
  sweep:
    dir: ${checkpoint.dir}/sweeps
    subdir: .
