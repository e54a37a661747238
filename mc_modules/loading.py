"""Makes a module refuse a state dict as a whole, before any of its children has loaded a part."""

from typing import Any

from torch import nn

from .core.checkpoint import check_entries
from .core.id_map import IdMap


class LoadsWhole(nn.Module):
    """A state dict with none of the module's keys is left to `strict`, as for any module."""

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if any(key.startswith(prefix) for key in state_dict):
            for name, child in self.named_modules():
                if isinstance(child, IdMap):
                    child._check_format(state_dict, f"{prefix}{name}.")
            check_entries(state_dict, prefix, self.state_dict(), type(self).__name__)
        super()._load_from_state_dict(state_dict, prefix, *args)
