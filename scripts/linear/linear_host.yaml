# Settings for the native backend. Inside solo-learn, scripts/solo/linear_host.yaml replaces them.
hydra:
  sweep:
    dir: outputs/sweeps
    subdir: .
