"""The papers' experiments: the comparison of methods, and the ablation studies."""
