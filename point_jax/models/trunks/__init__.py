"""The image backbones, one family per module. `base.Trunk` is their interface."""
