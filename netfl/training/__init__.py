"""The arithmetic: models, stacked training and evaluation."""
