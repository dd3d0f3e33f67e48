"""The outputs that `predict` derives from its predictions. `base.Output` is their interface."""
