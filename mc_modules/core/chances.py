"""Admission by any function of how often an id occurs in one step, as TorchRec's filters ask."""

from dataclasses import dataclass, field

import torch

from .hashing import id_hash, mix

# A chance is a share of this many equally likely draws, as many as `torch.rand` has.
DRAWS = 1 << 24


@dataclass(frozen=True, eq=False)
class ByCount:
    """Admission: an id seen at least `counts[i]` times in a step gets a row with `chances[i]`.

    The last entry that applies wins. The kernels do not know this rule: `withhold` applies it.
    """

    counts: torch.Tensor = field(repr=False)  # int64, ascending from 1
    chances: torch.Tensor = field(repr=False)  # int64, out of DRAWS
    period: int = 1  # an id draws once in this many steps

    def withhold(
        self, ids: torch.Tensor, counts: torch.Tensor, missing: torch.Tensor, salt: torch.Tensor
    ) -> None:
        """Make read-only, by negating their `counts`, the `missing` ids that are not admitted.

        A draw follows from the id and `salt` alone, so neither order nor ranks change it.
        """
        places = (missing & (counts > 0)).nonzero().squeeze(1)
        distinct, owners = ids[places].unique(return_inverse=True)
        own = counts[places]
        totals = torch.zeros_like(distinct).index_add_(0, owners, own.long())
        entries = torch.searchsorted(self.counts.to(ids.device), totals, right=True) - 1
        draws = mix(id_hash(distinct) ^ salt) & (DRAWS - 1)
        admitted = draws < self.chances.to(ids.device)[entries]
        counts[places] = torch.where(admitted[owners], own, -own)
