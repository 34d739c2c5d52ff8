"""Distillation of a frozen teacher into the encoder."""
