"""Detectors, which locate the people in an image. `base.Detector` is their interface."""
