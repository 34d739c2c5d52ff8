"""Backbones, encoders, pretrained weights and exports."""
