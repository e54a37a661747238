"""The id map, its policies and its kernels. Nothing here imports TorchRec."""
