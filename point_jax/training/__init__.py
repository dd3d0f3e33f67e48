"""Training: the step, the optimizer, the loop over steps, and the run around it."""
