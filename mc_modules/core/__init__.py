"""The id map, its policies and its kernels. Nothing here imports TorchRec."""

import os

# A process with another id is a fork of this one, which may have started OpenMP's threads.
IMPORTING_PROCESS = os.getpid()
