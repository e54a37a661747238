"""Trained state moves between any clusters, through stock PyTorch calls."""

import io
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import mc_modules as mc

from ..models import (
    ALWAYS,
    Case,
    Spec,
    Trainer,
    assert_same_contents,
    assert_same_run,
    draw_samples,
    managed,
    merged,
    run,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

ROW_WISE = Case((Spec("a", ("x", "y"), rows=101, partitions=5), Spec("b", ("z",), rows=40)))
STEPS = draw_samples(ROW_WISE, 14)


def placed(case, place):
    return replace(case, tables=tuple(replace(spec, place=place) for spec in case.tables))


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1)])
def test_saved_on_n_ranks_and_resumed_on_m(ranks, tmp_path, before, after):
    _, saved, _ = zip(*ranks(before, run, ROW_WISE, STEPS[:7], save=tmp_path), strict=True)
    _, loaded, _ = zip(*ranks(after, run, ROW_WISE, [], load=tmp_path), strict=True)
    assert_same_contents(merged(loaded), merged(saved), 0)
    assert_same_run(ranks(after, run, ROW_WISE, STEPS[7:], load=tmp_path), run(ROW_WISE, STEPS))


@pytest.mark.parametrize("optimizer", ["sgd", "rowwise"])
def test_row_wise_to_table_wise_with_idle_ranks_to_unsharded(ranks, tmp_path, optimizer):
    case, first, second = replace(ROW_WISE, optimizer=optimizer), tmp_path / "1", tmp_path / "2"
    ranks(2, run, case, STEPS[:5], save=first)
    ranks(3, run, placed(case, 1), STEPS[5:9], load=first, save=second)
    assert_same_run([run(case, STEPS[9:], load=second)], run(case, STEPS))


def stop_at_each_step(case):
    whole, saved = Trainer(case), []
    for step in STEPS[:4]:
        saved.append(io.BytesIO())
        torch.save([whole.model.state_dict(), whole.optimizer.state_dict()], saved[-1])
        whole.train([step])
    for stop, file in enumerate(saved):
        resumed = Trainer(case)
        model, optimizer = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        resumed.model.load_state_dict(model)
        resumed.optimizer.load_state_dict(optimizer)
        resumed.train(STEPS[stop:4])
        assert_same_contents(resumed.contents(), whole.contents(), 0)
    return whole.sparse.stats(all_ranks=True)["b"].evictions


def test_resuming_from_torch_save_at_any_step_is_exact(ranks):
    assert min(ranks(2, stop_at_each_step, Case(meta=True, options=ALWAYS))) > 0


def gather_whole_state():
    trainer = Trainer(ROW_WISE)
    trainer.train(STEPS[:7])
    state = trainer.model.state_dict()
    for key, value in state.items():
        if hasattr(value, "local_shards"):
            state[key] = torch.empty(value.size(), dtype=value.dtype)
            value.gather(0, None if dist.get_rank() else state[key], dtype=value.dtype)
    return state


def test_the_state_can_be_gathered_with_collectives(ranks):
    whole = Trainer(ROW_WISE)
    whole.train(STEPS[:7])
    torch.testing.assert_close(ranks(2, gather_whole_state)[0], whole.model.state_dict())


def shard_trained(case, sparse, by_state_dict):
    trainer = Trainer(case, None if by_state_dict else sparse)
    if by_state_dict:
        trainer.sparse.load_state_dict(sparse.state_dict())
    return trainer.train(STEPS[7:]), trainer.contents(), None


@pytest.mark.parametrize(
    ("by_state_dict", "sequence"), [(False, False), (False, True), (True, True)]
)
def test_a_trained_module_keeps_ids_and_vectors_when_sharded(ranks, by_state_dict, sequence):
    trainer = Trainer(Case(optimizer="sgd", sequence=sequence))
    trainer.train(STEPS[:7])
    actual = ranks(3, shard_trained, trainer.case, trainer.sparse, by_state_dict)
    assert_same_run(actual, run(trainer.case, STEPS))


def load_what_does_not_fit():
    trainer = Trainer(ROW_WISE)
    trainer.train(STEPS[:3])
    before = trainer.contents()
    other = replace(ROW_WISE, tables=(ROW_WISE.tables[0], Spec("b", ("z",), 40, partitions=3)))
    incomplete = Trainer(ROW_WISE).model.state_dict()
    del incomplete[next(key for key in incomplete if key.endswith("b.id_map.ids"))]
    for state, message in [
        (Trainer(other).model.state_dict(), "num_partitions=3"),
        (Trainer(placed(ROW_WISE, 0)).model.state_dict(), "another plan or world size"),
        (incomplete, "incomplete"),
    ]:
        with pytest.raises(mc.CheckpointError, match=message):
            trainer.model.load_state_dict(state)
    return trainer.contents(), before


def test_a_state_dict_that_does_not_fit_is_refused_on_every_rank(ranks):
    for after, before in ranks(2, load_what_does_not_fit):
        assert_same_contents(after, before, 0)


def resize_on_ranks(target_case):
    source, target = Trainer(ROW_WISE), Trainer(target_case)
    source.train(STEPS[:7])
    left_out = mc.resize(source.model, target.model)
    return target.train(STEPS[7:]), target.contents(), left_out


@pytest.mark.filterwarnings("ignore:.*is full")
@pytest.mark.parametrize(("rows", "place"), [(300, 1), (30, "rows")])
def test_resizing_on_ranks_equals_resizing_unsharded(ranks, rows, place):
    tables = tuple(replace(s, rows=rows, partitions=3, place=place) for s in ROW_WISE.tables)
    expected = resize_on_ranks(Case(tables))
    actual = ranks(3, resize_on_ranks, Case(tables))
    assert_same_run(actual, expected)
    assert [left_out for _, _, left_out in actual] == [expected[2]] * 3
    assert any(expected[2].values()) == (rows == 30)


def write_then_read(case):
    """Each rank writes some ids, and reads all of them and an unknown one."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    sparse, ids = Trainer(case).sparse, torch.arange(20) * 2**58 - 5
    vectors = torch.arange(80.0).view(20, 4)
    for table in "ab":
        assert sparse.write_vectors(table, ids[rank::size], vectors[rank::size]).all()
    asked = torch.cat([ids, torch.tensor([12345])])
    return [sparse.read_vectors(table, asked) for table in "ab"]


def test_vectors_are_written_and_read_by_id(ranks):
    case = Case(options={"admission": mc.AfterSightings(5)})
    vectors = torch.cat([torch.arange(80.0).view(20, 4), torch.zeros(1, 4)])
    for tables in [write_then_read(case), *ranks(3, write_then_read, case)]:
        torch.testing.assert_close(tables, [(vectors, torch.arange(21) < 20)] * 2)


def test_writing_more_ids_than_rows_says_which_were_left_out():
    sparse = managed(Case())
    with pytest.warns(RuntimeWarning, match="no room for 54"):
        written = sparse.write_vectors("b", torch.arange(100), torch.ones(100, 4))
    assert torch.equal(written, sparse.read_vectors("b", torch.arange(100))[1])
