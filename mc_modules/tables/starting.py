"""Finds how a table's new rows start, from its map or from the weights of an untrained table.

Sharded, every rank makes each call but `draw_sample`.
"""

from collections.abc import Sequence

import torch

from .ranks import describe_failure, failure_from
from .table import Table

_SAMPLE_ROWS = 1024
# A model with lazy layers is initialised after a dry run, so an unsharded table looks again.
_MOST_DRY_STEPS = 4


def start_tables(tables: Sequence[Table]) -> None:
    """Prepare the initializers of tables that were built or loaded since their last step."""
    if not (waiting := [table for table in tables if table.needs_start or _had_dry_run(table)]):
        return
    gathered = waiting[0].ranks.gather([_verdict(table) for table in waiting])
    for table, verdicts in zip(waiting, zip(*gathered, strict=True), strict=True):
        word = next(verdict for verdict in verdicts if verdict is not None)
        if isinstance(word, str):
            raise failure_from(word, "")
        if table.dry_steps > 0 and word != table.managed_map.initial_weights:
            table.weight[table.managed_map.fallback_rows()] = 0
        table.initializer.follow(word)
        table.managed_map.initial_weights = word
        table.needs_start = False


def draw_sample(table: Table, only_free: bool = False) -> None:
    """Initialise the rows that `start_tables` looks at, in weights that no user has set."""
    if table.id_map is not None and table.rows and not table.weight.is_meta:
        rows = (free_sample_rows if only_free else _sample_rows)(table).to(table.weight.device)
        table.initializer.follow(table.id_map.initial_weights)
        # By their numbers in the whole table, since another plan can join several ranks' samples.
        reset = table.initializer.reset(table.weight, rows, rows + table.rows.start)
        table.id_map.kernels(rows).reset_rows([reset])


def may_start_again(table: Table) -> bool:
    """Whether `start_tables` may have to look at it before its next step, too."""
    return 0 <= table.dry_steps <= _MOST_DRY_STEPS and table.has_weights and not table.ranks


def _had_dry_run(table: Table) -> bool:
    return table.dry_steps > 0 and may_start_again(table)


def _verdict(table: Table) -> int | str | None:
    """What this rank would have the table follow, or its error. None if it has no rows."""
    id_map = table.managed_map
    if not table.rows:
        return None
    rows = free_sample_rows(table)
    if id_map.steps() > max(table.dry_steps, 0) or not len(rows):
        return id_map.initial_weights
    try:
        word = table.initializer.word_for(table.weight[rows].cpu(), id_map.initial_weights)
    except ValueError as error:
        return describe_failure(error)
    if word and not table.has_all_weights():
        return describe_failure(
            ValueError(
                f"Table '{table.name}' shares its map with other weights, so it can be initialised "
                "only by its config's init_fn."
            )
        )
    return word


def free_sample_rows(table: Table) -> torch.Tensor:
    """Those of this rank that show how the table was initialised."""
    rows = _sample_rows(table)
    return rows[table.managed_map.tags[rows].cpu() == 0]


def _sample_rows(table: Table) -> torch.Tensor:
    rows = torch.arange(min(len(table.rows), _SAMPLE_ROWS), device="cpu")
    return rows[~torch.isin(rows, table.managed_map.fallback_rows().cpu())]
