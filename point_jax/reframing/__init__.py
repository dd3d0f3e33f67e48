"""Crops a video to another aspect ratio, following its speaker or main person."""

from point_jax.reframing.run import reframe_video

__all__ = ["reframe_video"]
