"""Selects the crop box around the main person, and extracts and encodes the crop."""
