"""The manual's code and the examples run, and its links lead somewhere."""

import multiprocessing
import os
import random
import re
import sys
from pathlib import Path

import pytest

import mc_modules as mc
import sharding
from benchmarks import waiting
from mc_modules import checkpoint, serving, store

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    "dlrm": r"step 200  loss 0\.[0-2]",
    "fx_tracing": "2 ids have a row",
    "reshard": r"saved on \d ranks +(.*)\nloaded on \d ranks +\1\nunsharded, resized +\1",
    "serve": r"2(: .*new item 0\.[89].*)\n.*(\n.*3: liked item 0\.[0-4].*){2}\n.*(\n.*4\1){2}",
    "store": r"30,000 rows +(\S+)\n.*\n.*and a store +\1",
}


def code_of(page):
    """The page's Python blocks, each at its own line numbers."""
    pieces = re.split(r"(?ms)(?<=^```python\n)(.*?)(?=^```$)", page.read_text())
    return "".join(p if index % 2 else "\n" * p.count("\n") for index, p in enumerate(pieces))


def run_page(page, folder):
    os.chdir(folder)
    exec(compile(code_of(page), str(page), "exec"), vars(sys.modules["__main__"]))


@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p).strip()], ids=lambda p: p.stem)
def test_a_pages_code_runs(page, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchrec.distributed"])
    process = context.Process(target=run_page, args=(page, tmp_path))
    process.start()
    waiting.join(process, waiting.COMMAND_SECONDS)
    assert process.exitcode == 0


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append((page.name, path, anchor))
    assert broken == []


def test_the_reference_has_every_public_name():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    modules = mc, sharding, checkpoint, serving, store
    assert [n for m in modules for n in m.__all__ if n not in words] == []


def output_of(*arguments, folder):
    command, environment = [sys.executable, *arguments], os.environ | {"OMP_NUM_THREADS": "1"}
    result = waiting.run(command, cwd=folder, env=environment)
    assert result.returncode == 0, result.stderr
    return re.sub(r"(?m)^.*connected peer ranks.*\n", "", result.stdout)  # Gloo's, in torch 2.9


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_shows_what_it_claims(name, tmp_path):
    assert re.search(EXAMPLES[name], output_of(ROOT / f"examples/{name}.py", folder=tmp_path))


def test_the_demo_beats_hashing_on_a_log_of_ones_own(tmp_path):
    draw, lines = random.Random(0), []
    for time in range(6000):  # items come and go, and each is either liked or not
        item = time // 20 + draw.randrange(30)
        lines.append(f"user-{draw.randrange(300)}::{item}::{5 if item % 2 else 2}::{time}")
    draw.shuffle(lines)
    (tmp_path / "log.dat").write_text("\n".join(lines))
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint "
    launch += "127.0.0.1:0 --local-addr 127.0.0.1"
    options = "--events log.dat --user 1 --item 2 --rating 3 --time 4"
    output = output_of(
        *launch.split(), ROOT / "examples/demo.py", *options.split(), folder=tmp_path
    )
    managed, hashed = map(float, re.findall(r"AUC with \D+([\d.]+)", output))
    assert "6,000 ratings on 2 ranks" in output
    assert managed > max(hashed + 0.1, 0.8)


def test_an_adopted_model_starts_where_the_hashed_one_was_and_overtakes_it(tmp_path):
    draw = random.Random(0)
    items = (draw.randrange(200) for _ in range(6000))
    lines = [f"{draw.randrange(50)},{item},{5 if item % 2 else 2}" for item in items]
    (tmp_path / "log.csv").write_text("\n".join(["user,item,rating", *lines]))
    output = output_of(ROOT / "examples/adopt.py", "--events", "log.csv", folder=tmp_path)
    rows = [[float(x) for x in line.split()[-3:]] for line in output.splitlines()[-3:]]
    (hashed, adopted, cold), _, (hashed_later, adopted_later, _) = rows
    assert hashed == adopted > cold == 0.5 and adopted_later > hashed_later
