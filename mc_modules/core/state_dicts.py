"""Decides whether a state dict fits a map, before anything is loaded."""

import re
from collections.abc import Mapping

import torch

from .hashing import id_hash, partition_of
from .layout import Layout
from .shards import Shards, shards_of
from .state import FORMAT_VERSION, OCCUPIED, STEP
from .state_keys import has_torchrecs_maps

# The version is in the key because torch.distributed.checkpoint writes into live tensors before
# any hook runs, and compares only keys and shapes first. `clock` shows it the partition count.
FORMAT_KEY = f"format_v{FORMAT_VERSION}"
StateDict = Mapping[str, torch.Tensor]
_CHECKED_ROWS = 1 << 17


class CheckpointError(RuntimeError):
    """A state dict is incomplete or does not fit. Nothing has been loaded from it."""


def format_record(layout: Layout) -> torch.Tensor:
    """The value under FORMAT_KEY."""
    return torch.tensor([FORMAT_VERSION, layout.num_rows, layout.num_partitions], device="cpu")


def check_format(state: Mapping[str, object], prefix: str, layout: Layout, owner: str) -> None:
    """Refuse a map that was saved in another format or layout."""
    record = state.get(prefix + FORMAT_KEY)
    if record is None:
        pattern = re.compile(re.escape(prefix) + r"format_v(\d+)")
        saved = [[int(match[1])] for key in state if (match := pattern.fullmatch(key))]
        if not saved:
            return  # check_entries names it among the missing keys
        values = saved[0]
    elif isinstance(record, torch.Tensor) and record.shape == (3,) and not record.is_meta:
        values = record.tolist()
    else:
        raise CheckpointError(
            f"{owner}: '{prefix}{FORMAT_KEY}' is damaged. Use another checkpoint."
        )
    if values[0] != FORMAT_VERSION:
        raise CheckpointError(
            f"{owner}: the state dict has format version {values[0]}, and this release reads "
            f"version {FORMAT_VERSION}. Upgrade mc-modules."
        )
    if len(values) == 3 and Layout(*values[1:]) != layout:
        raise CheckpointError(
            f"{owner}: the state dict has {values[1]:,} rows in {values[2]} partitions, and the "
            f"module has {layout.num_rows:,} in {layout.num_partitions}. Load it into a module "
            f"with {values[1]} rows and num_partitions={values[2]}, then move it over with "
            "mc_modules.resize(loaded, this). mc_modules.checkpoint.load does both for a folder."
        )


def check_entries(state: StateDict, prefix: str, expected: StateDict, owner: str) -> None:
    """Refuse a state dict whose keys under `prefix`, shapes or dtypes are not as `expected`."""
    given = {key[len(prefix) :]: value for key, value in state.items() if key.startswith(prefix)}
    if has_torchrecs_maps(given):
        raise CheckpointError(
            f"{owner}: this is a state dict of TorchRec's own managed-collision modules. "
            "Convert it with mc_modules.convert(state_dict, module)."
        )
    if missing := [prefix + key for key in expected if key not in given]:
        raise CheckpointError(
            f"{owner}: the state dict is incomplete, without {missing}. Ids and vectors only make "
            "sense together: load a whole checkpoint. To add a new table, pass strict=False."
        )
    if extra := [prefix + key for key in given if key not in expected]:
        raise CheckpointError(
            f"{owner}: the state dict has keys that the module lacks: {extra}. Build the module "
            "with the same tables. To drop a table, pass strict=False."
        )
    for key in expected:
        if not isinstance(given[key], torch.Tensor):
            raise CheckpointError(f"{owner}: '{prefix}{key}' is no tensor. Use another checkpoint.")
        saved, wanted = shards_of(given[key]), shards_of(expected[key])
        convertible = saved.dtype.is_floating_point and wanted.dtype.is_floating_point
        if saved.shape != wanted.shape or not (convertible or saved.dtype == wanted.dtype):
            raise CheckpointError(
                f"{owner}: '{prefix}{key}' is {saved.dtype}{list(saved.shape)} in the state dict "
                f"and {wanted.dtype}{list(wanted.shape)} in the module. Build the module as it was "
                "saved, and do not cast the state dict's integers."
            )
        if not saved.is_whole and (wanted.is_whole or _extents(saved) != _extents(wanted)):
            raise CheckpointError(
                f"{owner}: '{prefix}{key}' holds one rank's rows under another plan or world size. "
                "Save and load with torch.distributed.checkpoint, which reshards."
            )


def check_contents(
    state: StateDict, prefix: str, layout: Layout, partitions: range, owner: str
) -> set[int]:
    """Refuse a map whose tensors do not belong together in `partitions`. Returns their step.

    The tensors have passed `check_entries`. They are whole, or those partitions' alone.
    """
    if not partitions:
        return set()
    rows, steps = layout.rows(partitions), set()
    tags, ids, uses = (_own(state[prefix + name], rows) for name in ("tag_bytes", "ids", "uses"))
    clock = _own(state[prefix + "clock"], partitions)
    if any(tensor.is_meta for tensor in (tags, ids, clock)):
        return set()
    size = max(_CHECKED_ROWS * layout.num_partitions // layout.num_rows, 1)
    for first in range(0, len(partitions), size):
        group, own = partitions[first : first + size], clock[first : first + size].cpu()
        span = slice(*(layout.start(p) - rows.start for p in (group.start, group.stop)))
        parts = tags[span].cpu(), ids[span].cpu(), uses[span].cpu()
        if cause := _disagreement(*parts, own, layout, group):
            raise mixed_up(owner, cause)
        steps.update(own[:, STEP].tolist())
    return check_steps(steps, owner)


def check_steps(steps: set[int], owner: str) -> set[int]:
    """Refuse a map whose partitions are at several `steps`."""
    if len(steps) > 1:
        raise mixed_up(owner, f"its partitions are at the steps {min(steps)} to {max(steps)}")
    return steps


def mixed_up(owner: str, cause: str) -> CheckpointError:
    return CheckpointError(
        f"{owner}: the saved map is damaged, or put together from several moments: {cause}. Use "
        "another checkpoint, and have all ranks save between the same two steps."
    )


def _own(value: torch.Tensor, span: range) -> torch.Tensor:
    (local,) = shards_of(value).local.values()
    return local if len(local) == len(span) else local[span.start : span.stop]


def _extents(shards: Shards) -> dict[tuple[int, ...], torch.Size]:
    return {offsets: own.shape for offsets, own in shards.local.items()}


def _disagreement(
    tag_bytes: torch.Tensor,
    ids: torch.Tensor,
    uses: torch.Tensor,
    clock: torch.Tensor,
    layout: Layout,
    group: range,
) -> str | None:
    tags = tag_bytes[:, 0].int() | tag_bytes[:, 1].int() << 8
    rows = tags.nonzero().view(-1)
    ids, first = ids[rows], layout.start(group.start)
    if not torch.equal((id_hash(ids) & 0xFFFF).clamp_(min=1).int(), tags[rows]):
        return "its tags are not those of its ids"
    ends = torch.tensor([layout.start(p + 1) - first for p in group], device="cpu")
    places = torch.searchsorted(ends, rows, right=True)
    is_astray = partition_of(ids, layout.num_partitions) != places + group.start
    if is_astray.any() or tags[ends - 1].any():
        return "some ids are in rows that they cannot have"
    if not torch.equal(places.bincount(minlength=len(group)), clock[:, OCCUPIED]):
        return "its clock counts other rows than are occupied"
    if ((tags == 0) & (uses != 0)).index_fill_(0, ends - 1, False).any():
        return "some of its free rows have been used"
    return None
