import itertools

import pytest

from mc_modules.cli import console, main


@pytest.fixture(scope="session")
def write(tmp_path_factory):
    """Writes text or bytes to a new file, and returns its path."""
    folder, numbers = tmp_path_factory.mktemp("logs"), itertools.count()

    def write(content, suffix="log"):
        path = folder / f"{next(numbers)}.{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command line in this process, and returns its status, output and errors."""
    monkeypatch.setattr(console, "LINE_SECONDS", 1e9)  # so that a slow machine prints the same

    def command(*args):
        try:
            status = main([str(arg) for arg in args])
        except SystemExit as exit_:
            status = exit_.code
        return status, *capsys.readouterr()

    return command
