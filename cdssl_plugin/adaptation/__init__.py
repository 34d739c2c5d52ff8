"""Adaptation of pretrained weights."""
