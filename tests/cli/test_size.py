import json
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tqdm import tqdm

from benchmarks import waiting
from mc_modules import IdMap
from mc_modules.cli import COMMANDS, console
from mc_modules.cli.size.replay import Replayer, collision_rate, find_size
from mc_modules.cli.size.report import draw
from mc_modules.core.hashing import id_hash

pytestmark = pytest.mark.filterwarnings("error:IdMap is full")
IDS = (2000 ** np.random.default_rng(0).random(4000)).astype(np.int64)
NO_BAR = tqdm(disable=True)


@pytest.fixture
def size(command, write):
    """Runs `size` on IDS, which the file holds in reverse."""
    rows = [f"{time},{id_}\n" for time, id_ in enumerate(IDS)]
    path = write("time,item\n" + "".join(reversed(rows)) + "9,\n")
    usual = {"--column": "item", "--time-column": "time", "--batch-size": 50}

    def size(*args):
        rest = [word for pair in usual.items() if pair[0] not in args for word in pair]
        return command("size", path, *rest, *args)

    return size


def replayed(ids, rows, eviction, batch_size, **options):
    id_map = IdMap(rows, eviction=eviction, **options)
    for batch in torch.from_numpy(ids).split(batch_size):
        id_map(batch)
    return id_map


def test_the_recommendation_meets_the_target_and_a_little_less_does_not(size):
    status, output, _ = size("--target", "65%", "--json")
    result = json.loads(output)
    assert status == 0
    assert (result["events"], result["distinct_ids"]) == (len(IDS), len(set(IDS)))
    assert result["skipped_rows"] == 1
    choice = result["recommendation"]
    assert replayed(IDS, choice["rows"], choice["eviction"], 50).stats().hit_rate >= 0.65
    smaller = [each for each in result["replays"] if each["rows"] < choice["rows"]]
    assert all(each["hit_rate"] < 0.65 for each in smaller)
    assert smaller[-1]["rows"] > 0.9 * choice["rows"]


def test_the_figures_are_those_of_a_real_map_under_the_given_options(size):
    _, output, _ = size("--rows", 90, "--eviction", "lru", "--hold-steps", 5, "--dim", 8, "--json")
    figures = json.loads(output)["replays"][0]
    with pytest.warns(RuntimeWarning, match="is full"):
        id_map = replayed(IDS, 90, "lru", 50, hold_steps=5)
    for name in ("hit_rate", "evictions", "fallback_reads"):
        assert figures[name] == getattr(id_map.stats(), name) > 0
    assert figures["map_bytes"] == sum(each.nbytes for each in id_map.state_dict().values())
    assert figures["weight_bytes"] == 90 * 8 * 4


@settings(max_examples=15)
@given(
    st.lists(st.integers(-5, 25), min_size=1, max_size=150),
    st.integers(2, 20),
    st.integers(1, 6),
    st.integers(1, 3),
    st.sampled_from(["always", "contested"]),
)
def test_what_a_table_forgets_is_what_its_changes_say(ids, rows, batch_size, hold, admission):
    id_map = IdMap(rows, hold_steps=hold, admission=admission)
    evicted, returned, forgotten, last_step, lost = set(), set(), set(), {}, 0
    for step, batch in enumerate(torch.tensor(ids).split(batch_size)):
        for id_, row in zip(batch.tolist(), id_map.find(batch).tolist(), strict=True):
            lost += id_ in evicted
            if step - last_step.get(id_, step) > hold:
                returned.add(id_)
                forgotten |= {id_} if row < 0 else set()
            last_step[id_] = step
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the map is full
            id_map(batch)
        evicted.update(id_map.last_changes().evicted_ids.tolist())
    replayer = Replayer(np.array(ids), NO_BAR, batch_size, hold, 64, admission)
    sizing = find_size(replayer, ["frequency"], [rows])
    (replay,) = [each for each in sizing.replays if each.rows == rows]
    assert replay.lost_vector_rate == lost / len(ids)
    assert replay.forgotten_rate == len(forgotten) / max(len(returned), 1)
    assert replay.kept_rate == len(id_map.items()[0]) / len(set(ids))


def test_a_size_that_forgets_ids_between_their_bursts_comes_with_a_warning(command, write):
    bursts = np.tile(np.arange(100), 2).repeat(200)
    args = ("size", write("\n".join(map(str, bursts))), "--column", 1, "--batch-size", 150)
    args += ("--target", 0.4, "--eviction", "lru", "--rows", 10, 50)
    result = json.loads(command(*args, "--json")[1])
    choice = result["recommendation"]
    assert [choice[f"{name}_rate"] for name in ("lost_vector", "forgotten", "kept")] == [
        0.5,
        1,
        0.09,
    ]
    assert "forgets most returning ids" in result["advice"][0]
    assert '130 rows with eviction="lru" forgets 0.0%' in " ".join(command(*args)[1].split())


def test_sizes_are_replayed_under_the_default_admission_unless_another_is_named(size):
    usual = ("--eviction", "frequency", "--json", "--rows", 100)
    for named, options in (((), {}), (("--admission", "always"), {"admission": "always"})):
        result = json.loads(size(*usual, *named)[1])["replays"][0]
        stats = replayed(IDS, 100, "frequency", 50, **options).stats()
        assert (result["hit_rate"], result["evictions"]) == (stats.hit_rate, stats.evictions)
        assert result["admission"] == options.get("admission", "auto")


def test_the_collision_rate_is_that_of_a_real_hash():
    counts = (id_hash(torch.arange(50_000)) % 70_001).bincount()
    shared = counts[counts > 1].sum().item()
    assert collision_rate(50_000, 70_001) == pytest.approx(shared / 50_000, abs=0.01)
    assert collision_rate(1, 2) == 0


def test_the_report_marks_its_recommendation(size):
    status, output, _ = size("--rows", 90)
    (marked,) = [line.split() for line in output.splitlines() if line.endswith("<-")]
    assert status == 0 and "Skipped 1 row" in output
    assert f'Recommended: {marked[0]} rows with eviction="{marked[1]}"' in output


def test_the_report_says_when_no_size_will_do(size, command, write):
    _, output, _ = size("--target", 0.99, "--rows", 90)
    assert "99.00% is out of reach" in output and "Recommended" not in output
    assert "no id comes back" in command("size", write("1\n2\n3\n"), "--column", 1)[1]


def test_progress_counts_every_replayed_event(tmp_path):
    with (tmp_path / "bar").open("w") as file, tqdm(file=file) as bar:
        sizing = find_size(Replayer(IDS, bar, 500, 2, 64, "auto"), ["lru"], [50, 99])
        assert bar.n == bar.total == len(IDS) * len(sizing.replays)


def test_a_long_run_shows_progress_in_plain_lines_and_keeps_the_json_clean(size, monkeypatch):
    monkeypatch.setattr(console, "LINE_SECONDS", 1e-9)
    _, output, errors = size("--rows", 90, "--eviction", "lru", "--json")
    assert json.loads(output)["events"] == len(IDS)
    assert errors.startswith("Reading: 4.00k events") and "\r" not in errors
    assert errors.splitlines()[-1].startswith("Replaying 90 rows, lru: 100%")


def test_the_plot_is_saved_and_shows_the_replays(size, tmp_path):
    assert size("--rows", 100, "--plot", tmp_path / "out.png")[0] == 0
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    sizing = find_size(Replayer(IDS, NO_BAR, 500, 2, 64, "auto"), ["lru"])
    curve = draw(sizing).axes[0].lines[0]
    assert curve.get_xydata().tolist() == [[each.rows, each.hit_rate] for each in sizing.replays]


@pytest.mark.parametrize(
    "args, cause",
    [
        (["--column", "itme"], "no column 'itme'"),
        (["--target", "95"], "0.9 or 90%"),
        (["--target", "nan"], "0.9 or 90%"),
        (["--rows", "1"], "whole number from 2"),
        (["--batch-size", "0"], "whole number from 1"),
        (["--encoding", "ansi-ish"], "is not an encoding"),
        (["--eviction", "fifo"], "invalid choice"),
        (["--plot", "s3://bucket/out.png"], "is a URL"),
        (["--admission", "never"], "invalid choice"),
        (["--plot", "out.doc"], "must end in .png"),
        (["--plot", "absent/out.png"], "no folder absent"),
    ],
)
def test_an_error_is_one_line_and_a_status(size, args, cause):
    status, output, errors = size(*args)
    assert status != 0 and output == ""
    assert cause in errors and errors.count("\n") == 1


@pytest.mark.parametrize("library", ["pyarrow", "dateutil", "tqdm", "matplotlib"])
def test_a_missing_library_is_named(size, monkeypatch, tmp_path, library):
    monkeypatch.setitem(sys.modules, library, None)
    status, _, errors = size("--plot", tmp_path / "out.png")
    assert status == 1 and re.search(f"Run: pip install (python-)?{library}$", errors)


def test_a_broken_installation_points_to_doctor(size, monkeypatch):
    monkeypatch.setitem(sys.modules, "mc_modules.cli.size.replay", None)
    status, _, errors = size()
    assert status == 1 and errors.endswith("Run: mc-modules doctor\n") and errors.count("\n") == 1


def python(*args):
    root = Path(__file__).parents[2]
    return waiting.run([sys.executable, *args], cwd=root)


def test_help_imports_nothing_heavy():
    done = python("-X", "importtime", "-m", "mc_modules", "--help")
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and done.stdout.startswith("usage: mc-modules")
    assert "argparse" in imported
    assert not imported & {"torch", "numba", "numpy", "pyarrow", "matplotlib"}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(command, name):
    status, output, _ = command(name, "--help")
    assert status == 0 and output.startswith(f"usage: mc-modules {name}") and "--json" in output


def test_size_needs_no_torchrec_and_survives_an_ascii_terminal(write):
    script = (
        "import sys; sys.modules.update(torchrec=None, fbgemm_gpu=None);"
        "sys.stdout.reconfigure(encoding='ascii');"
        "from mc_modules.cli import console, main; console.LINE_SECONDS = 1e9; sys.exit(main())"
    )
    done = python("-c", script, "size", write("id\né\né\n"), "--column", "id")
    assert done.returncode == 0, done.stderr
    assert "2 events, 1 distinct" in done.stdout


def test_an_option_that_takes_a_list_counts_each_time(size):
    options = "--rows 90 --eviction lru --rows 200 300 --eviction lfu --json"
    replays = json.loads(size(*options.split())[1])["replays"]
    tried = {(each["rows"], each["eviction"]) for each in replays if each["rows"] <= 300}
    assert tried == {(rows, policy) for rows in (90, 200, 300) for policy in ("lru", "lfu")}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("size log --column a --column b", "--column: it is given twice"),
        ("size log --col a --column=a", "--column: it is given twice"),
        ("size log --column a --dim 64 --dim 8", "--dim: it is given twice"),
        ("size log --column a --day-first --month-first", "--month-first: not with --day-first"),
        ("size log --column a --month-first", "need --time-column"),
        ("inspect folder --verify --verify", "--verify: it is given twice"),
        ("doctor --json --json", "--json: it is given twice"),
    ],
)
def test_an_argument_that_would_be_dropped_is_refused(command, arguments, cause):
    status, output, error = command(*arguments.split())
    assert status and not output and cause in error


def test_a_repeated_file_and_a_separator_of_no_use_are_noted(command, write):
    path = write("".join(f'{{"item": {id_}}}\n' for id_ in IDS))
    output = command("size", path, path, "--column", "item", "--separator", ";", "--rows", 90)[1]
    assert "is read once" in output and "--separator does not apply" in output
