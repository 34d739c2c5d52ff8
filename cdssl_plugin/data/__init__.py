"""Image sources, labels, splits and batch loading."""
