"""Storage of models and runs: formats, migrations, checkpoints and import from PyTorch."""
