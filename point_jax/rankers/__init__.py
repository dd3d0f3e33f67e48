"""The methods that rank people. `base.Ranker` is their interface."""
