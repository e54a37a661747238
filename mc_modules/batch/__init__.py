"""Pure functions on batches: features in, pooling, outputs. Nothing here holds any state."""
