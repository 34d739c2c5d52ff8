# solo-learn's name for barlow_twins.yaml.
defaults:
  - barlow_twins
  - _self_
