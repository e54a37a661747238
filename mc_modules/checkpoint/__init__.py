"""Saves and loads a whole model: its tensors, its optimizers and its stores' rows.

Start at `saving.py` and `loading.py`. `model.py` and `optimizers.py` name what the live model has,
and `saved.py` what a checkpoint has. `model_loading.py` and `optimizer_loading.py` match the two.
`describe.py` is for `mc-modules inspect`, and most other files have one part of the format.
"""

from .loading import load
from .saving import save

__all__ = ["load", "save"]
