"""Exports a model as a directory to share, as StableHLO or as ONNX."""
