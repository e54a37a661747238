"""Collections that only read, for snapshots and for TorchRec's quantized inference."""
