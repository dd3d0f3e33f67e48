"""Ramanathan et al.'s model as a ranker over clips."""
