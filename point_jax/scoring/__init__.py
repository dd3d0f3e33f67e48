"""Evaluation of rankers and of prediction files, and visualization of their results."""
