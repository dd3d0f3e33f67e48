"""Benchmarks of point_jax against PyTorch. Start with `python -m benchmarks.run --help`."""
