"""The manual's code and the examples run, and its links lead somewhere."""

import importlib
import multiprocessing
import os
import random
import re
import runpy
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from benchmarks import waiting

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


def run_in_processes(function, *calls):
    """Call `function` with each tuple of arguments, all at once and each in a new process."""
    # Importing TorchRec takes longer than most examples. But it also starts a GPU's driver, which
    # a forked process could then not use.
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    context.set_forkserver_preload(["torchrec.distributed"])
    processes = [context.Process(target=function, args=arguments) for arguments in calls]
    with ExitStack() as stack:
        for process in processes:
            process.start()
            stack.callback(waiting.join, process, 0)  # which kills it, if it is still running
        for process in processes:
            waiting.join(process, waiting.COMMAND_SECONDS)
            assert process.exitcode == 0


def run_page(page, folder):
    os.chdir(folder)
    exec(compile(code_of(page), str(page), "exec"), vars(sys.modules["__main__"]))


@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p).strip()], ids=lambda p: p.stem)
def test_a_pages_code_runs(page, tmp_path):
    run_in_processes(run_page, (page, tmp_path))


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append((page.name, path, anchor))
    assert broken == []


def test_the_reference_has_every_public_name():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    packages = "mc_modules sharding mc_modules.checkpoint mc_modules.serving mc_modules.store"
    modules = map(importlib.import_module, packages.split())  # here, so that no example has them
    assert [n for m in modules for n in m.__all__ if n not in words] == []


def without_gloos_lines(output):
    return re.sub(r"(?m)^.*connected peer ranks.*\n", "", output)  # in torch 2.9


def run_example(command, folder, environment):
    """Do as `python examples/<command> >> output` would in `folder`."""
    script, *options = command.split()
    os.chdir(folder)
    os.environ.update(environment, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 1)
    sys.path.insert(0, str(ROOT / "examples"))
    sys.argv = [str(ROOT / "examples" / script), *options]
    runpy.run_path(sys.argv[0], run_name="__main__")


def output_of_example(command, folder, environments=({},)):
    run_in_processes(run_example, *[(command, folder, each) for each in environments])
    return without_gloos_lines((folder / "output").read_text())


def output_on_two_ranks(command, folder):
    """The ranks get what torchrun would give them: a store to meet at, and its variables."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    job = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "TORCHELASTIC_RUN_ID": "demo",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return output_of_example(command, folder, [job | {"RANK": n, "LOCAL_RANK": n} for n in "01"])


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_shows_what_it_claims(name, tmp_path):
    assert re.search(EXAMPLES[name], output_of_example(f"{name}.py", tmp_path))


def test_the_demo_beats_hashing_on_a_log_of_ones_own(tmp_path):
    draw, lines = random.Random(0), []
    for time in range(6000):  # items come and go, and each is either liked or not
        item = time // 20 + draw.randrange(30)
        lines.append(f"user-{draw.randrange(300)}::{item}::{5 if item % 2 else 2}::{time}")
    draw.shuffle(lines)
    (tmp_path / "log.dat").write_text("\n".join(lines))
    command = "demo.py --events log.dat --user 1 --item 2 --rating 3 --time 4"
    output = output_on_two_ranks(command, tmp_path)
    managed, hashed = map(float, re.findall(r"AUC with \D+([\d.]+)", output))
    assert "6,000 ratings on 2 ranks" in output
    assert managed > max(hashed + 0.1, 0.8)


def test_an_adopted_model_starts_where_the_hashed_one_was_and_overtakes_it(tmp_path):
    draw = random.Random(0)
    items = (draw.randrange(200) for _ in range(6000))
    lines = [f"{draw.randrange(50)},{item},{5 if item % 2 else 2}" for item in items]
    (tmp_path / "log.csv").write_text("\n".join(["user,item,rating", *lines]))
    output = output_of_example("adopt.py --events log.csv", tmp_path)
    rows = [[float(x) for x in line.split()[-3:]] for line in output.splitlines()[-3:]]
    (hashed, adopted, cold), _, (hashed_later, adopted_later, _) = rows
    assert hashed == adopted > cold == 0.5 and adopted_later > hashed_later
