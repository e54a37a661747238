"""A rank's rows, in FBGEMM's tensors: looking them up, and updating them with their optimizer."""
