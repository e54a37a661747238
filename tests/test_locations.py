"""A mistyped URL never becomes a folder, and no password reaches a message, a file or a pickle."""

import copy
import io
import logging
import multiprocessing
import os
import pickle
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_storage_options

import mc_modules as mc
from mc_modules import checkpoint, serving
from mc_modules.cli import main
from mc_modules.files import folder_at, locations, shown
from mc_modules.store import LmdbStore, RedisStore, StoreError
from mc_modules.store.locations import store_at

from .store.conftest import start_redis  # noqa: F401 (a fixture)

WORD = "hunter2"
IDS = torch.arange(50)
VECTORS = IDS[:, None].expand(-1, 4).float()


class Locked(LocalFileSystem):
    """Local files behind a URL with a password, which a refusal quotes."""

    protocol = "locked"

    def __init__(self, password=None):
        if password != WORD:
            raise RuntimeError(f"{password} is wrong")
        super().__init__()

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"password": infer_storage_options(url).get("password")}

    @classmethod
    def _strip_protocol(cls, path):
        return infer_storage_options(path)["path"]


fsspec.register_implementation("locked", Locked)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MC_MODULES_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def redis_url(start_redis):  # noqa: F811
    return start_redis("--requirepass", WORD).url.replace("//", f"//:{WORD}@")


def table(rows=100, store=None):
    import torchrec  # which a worker need not wait for

    config = torchrec.EmbeddingBagConfig(rows, 4, "t", feature_names=["t"])
    sparse = mc.manage(torchrec.EmbeddingBagCollection([config]), store=store)
    sparse.write_vectors("t", IDS, VECTORS)
    return sparse


def whole_chain(error):
    """All that an error holds, including what `from None` keeps from being printed."""
    links = filter(None, (error.__cause__, error.__context__))
    return "".join([*traceback.format_exception(error), repr(error), *map(whole_chain, links)])


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


SCHEMES = ["redis//", "redis:/", "redis:", "redis;//", "redis:\\\\", "redis: //", "REDIS//"]
SCHEMES += ["rdis//", "rdis:/", "URL=redis://", "://", "//", "", "file://", "/run/redis:/"]
PASSWORDS = ["hunter2", "hun@ter2", "hun/ter2", "hun#ter2", "hun?ter2", "hun ter2", "h@un/ter2"]
TYPOS = [
    *(
        f"{scheme}{user}:{password}@{host}"
        for scheme in SCHEMES
        for user in ("", "me")
        for password in PASSWORDS
        for host in ("127.0.0.1:1/0", "cache.invalid:6379")
    ),
    *(f"redis://me:hun{mark}ter2@cache.invalid/0" for mark in "/#?"),
    *(f"{scheme}cache:6379/0?password=hunter2" for scheme in SCHEMES),
    *(f"redis://cache:6379{mark}password=hunter2" for mark in (",", "/0&", "/0;", " ")),
    *(":hunter2@cache", "me:hunter2@cache", "me:hun/ter2@cache", "hunter2@cache:6379"),
    *("hunter2@localhost", "redis/hunter2@localhost/0", "localhost:1:hunter2"),
    *("redis://:hunter2", "redis://me:hunter2cache:6379", "redis//me:hunter2@cache"),
    *("cache:6379,password=hunter2", "cache:6379/0?db=1", "redis//cache:6379/0", "redis:cache"),
    *("localhost:6379", "10.0.0.12:80/0", "[::1]:6379", "s3.invalid:9000/bucket", "s3:bucket"),
    *("/data/s3:/bucket", "s3:/bucket"),
    *("s3://key:hunter2@bucket", "s3://key:hun/ter2@bucket", "me@cache:/folder"),
    *("$REDIS_URL", "${REDIS_URL}", "$HOME/store", "%REDIS_URL%", "rdis://:hunter2@cache"),
]


@pytest.mark.parametrize(
    ("kind", "around"),
    [*((str, own) for own in ("{}", " {}", "{}\n", "'{}'")), (Path, "{}"), (Path, '"{}"\r\n')],
)
def test_a_mistyped_url_is_refused_without_its_password(kind, around):
    for typo in TYPOS:
        for take in (store_at, LmdbStore, folder_at):  # none of them connects
            with pytest.raises(ValueError) as caught:
                pytest.fail(f"{take(kind(around.format(typo)))} was made of {typo}")
            message = str(caught.value)
            assert "starts with ./" in message or "Use a local folder" in message
            assert "hun" not in message and "ter2" not in whole_chain(caught.value), typo


@pytest.mark.parametrize("text", ["s3//bucket", " s3://bucket/x", "s3://bucket/x\n", "gs://b/x'"])
def test_a_mistyped_bucket_is_refused(text):
    with pytest.raises(ValueError, match="mistyped URL"):
        folder_at(text)


@pytest.mark.parametrize("name", ["cache:6379", "cache:6379/0", ":6379", "localhost", "10.0.0.1/0"])
def test_a_servers_address_is_no_store_unless_it_is_given_as_a_folder(name):
    for location in (name, Path(name), f"{name}\n"):
        with pytest.raises(ValueError, match="not of the form redis://"):
            store_at(location)
    for location in (f"./{name}", Path(name).absolute()):
        assert store_at(location).folder == os.path.abspath(name)


@pytest.mark.parametrize(
    "name",
    [
        *("runs/2026-01-01T12:00:00", "2026-01-01T12:00:00", "run-2026-01-01T12:00:00Z/model@v2"),
        *("/home/jo@corp/store", "/home/jo@corp/12:00/a@b", "model@v2", "run:1/model@v2", "12:30"),
        *("model@2026-01-01T12:00", "runs/ndcg:0.5@10", "runs/step:1000", "runs//store", "run:1"),
        *("redis", "redis/store", "redis-store", "s3/bucket", "lr=0.1,dim=8", "my store", "a$b"),
        *("a:b/c", "./s3:/x", "what?", "./$REDIS_URL", "//data/x", "model.pt"),
    ],
)
def test_an_ordinary_name_is_a_folder(name):
    assert str(store_at(name)) == str(folder_at(name)) == os.path.abspath(name)
    assert shown(name) == name


def test_a_checkpoint_can_be_named_like_an_address():
    assert str(folder_at("step:1000")) == os.path.abspath("step:1000")


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://bucket/team@corp/x", "s3://bucket/team@corp/x"),
        ("s3://arn:aws:s3:r:1:accesspoint/a/x", "s3://arn:aws:s3:r:1:accesspoint/a/x"),
        ("abfs://box@account/x", "abfs://box@account/x"),
        ("dir://in::sftp://me:hunter2@host/x", "dir://***@host/x"),
        ("sftp://me:hun/t@er2@host:22/x", "sftp://***@host:22/x"),
        ("https://token@host/x", "https://***@host/x"),
        ("az://box/x?sig=hunter2", "az://box/x?***"),
        ("ftp://me:hun?ter2@host/x", "ftp://***"),
        ("https://host:1/x?user=a@b&sig=hunter2", "https://***"),
        ("unix://me@/run/sock?password=hunter2&db=1", "unix://***@/run/sock?***&db=1"),
        ("rediss://host?ssl_password=hunter2&ssl_ca_path=/a", "rediss://host?***&ssl_ca_path=/a"),
        ("redis://host?db=1?password=hunter2", "redis://host?***"),
    ],
)
def test_secrets_are_left_out_of_a_url(url, expected):
    assert shown(url) == expected


@pytest.mark.parametrize("typo", ["redis//:hunter2@127.0.0.1:1/0", "'s3:key:hun\\ter2@bucket'\n"])
def test_every_call_and_command_refuses_a_mistyped_url(typo, capsys):
    sparse = table()
    for call in (
        lambda: table(store=typo),
        lambda: table(store={"t": Path(typo)}),
        lambda: table(store={typo: "t"}),
        lambda: serving.export(sparse, typo),
        lambda: serving.load(typo),
        lambda: serving.compact(typo),
        lambda: checkpoint.save(typo, sparse),
        lambda: checkpoint.load(typo, sparse),
    ):
        with pytest.raises(ValueError) as caught:
            call()
        assert "ter2" not in whole_chain(caught.value)
    size = ["size", "log.csv", "--column", "1"]
    for words in ([], ["inspect"], ["inspect", "x"], ["size"], [*size, "--plot"]):
        assert main([*words, typo]) != 0
    assert main([*size, f"--rows={typo}"]) != 0
    printed = capsys.readouterr().err
    assert printed.count("***") == 6 and "ter2" not in printed
    assert os.listdir() == []


def test_no_error_holds_a_password_that_a_client_or_a_server_quotes(start_redis):  # noqa: F811
    with pytest.raises(serving.SnapshotError, match=r"locked://\*\*\*@host/x") as caught:
        serving.load(f"locked://me:not-{WORD}@host/x")
    assert WORD not in whole_chain(caught.value)
    server = start_redis("--rename-command", "AUTH", "", "--rename-command", "HELLO", "")
    with pytest.raises(StoreError, match="unknown command") as caught:
        table(store=server.url.replace("//", f"//:{WORD}@"))
    assert WORD not in whole_chain(caught.value)


def test_nothing_that_a_job_leaves_holds_a_password(redis_url, tmp_path, caplog, capsys):
    caplog.set_level(logging.DEBUG)
    sparse, url = table(9, redis_url), f"locked://me:{WORD}@host{tmp_path}"
    serving.export(sparse, f"{url}/published")
    checkpoint.save(f"{url}/saved", sparse)
    checkpoint.load(f"{url}/saved", sparse)
    for place in (redis_url, f"{url}/published", f"{url}/saved"):
        assert main(["inspect", place, "--verify", "--json"]) == 0
    snapshot = serving.load(f"{url}/published")
    things = [sparse, sparse.state_dict(), RedisStore(redis_url), folder_at(url), snapshot]
    things += [snapshot["t"], snapshot.module(), snapshot.module(frozen=True)]
    left = [*map(saved, things), *(f"{thing} {thing!r}".encode() for thing in things)]
    left += [bytes(p) + (p.read_bytes() if p.is_file() else b"") for p in tmp_path.rglob("*")]
    left += [text.encode() for text in (caplog.text, *capsys.readouterr())]
    assert not [each for each in left if WORD.encode() in each]

    twins = [copy.deepcopy(sparse), torch.load(io.BytesIO(saved(sparse)), weights_only=False)]
    for twin in twins:
        assert torch.equal(twin.read_vectors("t", IDS)[0], VECTORS)
    twin = pickle.loads(pickle.dumps(snapshot))
    serving.export(sparse, f"{url}/published")
    assert twin.refresh() and torch.equal(twin["t"].lookup(IDS)[0], VECTORS)


def test_a_traced_module_holds_no_password(redis_url):
    from torchrec.fx import symbolic_trace

    traced = symbolic_trace(table(9, redis_url))
    assert WORD not in traced.code and WORD.encode() not in saved(traced)


def test_a_pickle_keeps_the_database_and_the_options(start_redis):  # noqa: F811
    server = start_redis("--requirepass", WORD).url.removesuffix("/0")
    urls = [f"{server}?password={WORD}&db={number}&socket_timeout=9" for number in (1, 2)]
    pickles = [pickle.dumps(RedisStore(url)) for url in urls]
    RedisStore(urls[0]).write("t", {b"key": b"value"})
    assert [pickle.loads(each).read("t", [b"key"]) for each in pickles] == [[b"value"], [None]]


def test_a_pickle_that_holds_a_password_opens(redis_url, tmp_path, monkeypatch):
    store, url = RedisStore(redis_url), f"locked://me:{WORD}@host{tmp_path}/published"
    store.write("t", {b"key": b"value"})
    serving.export(table(), url)
    with monkeypatch.context() as patch:  # as earlier releases pickled them
        patch.setattr("mc_modules.store.redis_store.for_pickle", str)
        patch.setattr("mc_modules.serving.snapshot.for_pickle", str)
        old = pickle.dumps((store, serving.load(url)))
    assert old.count(WORD.encode()) == 2
    monkeypatch.setattr(locations, "_given", {})
    opened = pickle.loads(old)
    assert use(*opened) == ([b"value"], False) and WORD.encode() not in pickle.dumps(opened)


def use(store, snapshot):
    return store.read("t", [b"key"]), snapshot.refresh()


def unpickle_and_use(data, redis_url, url, cache):
    os.environ["MC_MODULES_CACHE"] = cache
    store, snapshot = pickle.loads(data)
    assert torch.equal(snapshot["t"].lookup(IDS)[0], VECTORS)  # from the cache
    for call in (lambda: store.read("t", [b"key"]), snapshot.refresh):
        with pytest.raises((PermissionError, serving.SnapshotError), match="pass the whole URL"):
            call()
    RedisStore(redis_url), serving.load(url)
    result = use(*pickle.loads(data))
    locations._given.clear()
    return result


def test_a_worker_is_handed_the_password_and_a_stranger_is_told_how_to_give_it(redis_url, tmp_path):
    url = f"locked://me:{WORD}@host{tmp_path}/published"
    serving.export(table(), url)
    both = RedisStore(redis_url), serving.load(url)
    both[0].write("t", {b"key": b"value"})
    sent = bytes(ForkingPickler.dumps(both))
    assert WORD.encode() not in sent and use(*pickle.loads(sent)) == ([b"value"], False)
    context = multiprocessing.get_context("forkserver")  # whose forks inherit nothing from here
    context.set_forkserver_preload(["torchrec.distributed"])
    with ProcessPoolExecutor(1, context) as worker:
        cache = os.environ["MC_MODULES_CACHE"]
        stranger = worker.submit(unpickle_and_use, pickle.dumps(both), redis_url, url, cache)
        assert stranger.result(120) == worker.submit(use, *both).result(120) == ([b"value"], False)
