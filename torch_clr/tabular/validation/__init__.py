"""Measure a model on rows that its search never saw: folds, confidence intervals, baselines and the verdict."""
