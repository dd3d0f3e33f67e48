"""Host-side data loading: annotations → records → TFDS → Grain → padded batches, without JAX."""
