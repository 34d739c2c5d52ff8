# The linear probe, which is the same for every method.
defaults: [defaults, _self_]
