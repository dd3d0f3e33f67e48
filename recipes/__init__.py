"""The training recipes of the shipped models."""
