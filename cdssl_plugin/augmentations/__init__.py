"""Batched augmentations: parameters are sampled on the CPU and applied on the training device."""
