"""Datasets for training and evaluation: splits, TFDS cache, synthetic scenes and Grain batches."""
