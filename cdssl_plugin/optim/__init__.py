"""Optimizers and update guards that the trainer and the solo-learn plugin share."""
