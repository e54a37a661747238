import pytest

from ..store.conftest import location, one_torch_thread, start_redis  # noqa: F401  (fixtures)


@pytest.fixture
def small_files(monkeypatch):
    """Many files and chunks, from little data."""
    for name, value in {
        "stored_rows._FILE_BYTES": 1500,
        "stored_rows._BATCH_BYTES": 3000,
        "stored_rows._ROWS_PER_SAMPLE": 4,
        "stored_rows._MERGED_FILES": 3,
        "tensors.CHUNK_BYTES": 400,
        "tensors.FILE_BYTES": 3000,
        "stored_rows.CHUNK_ROWS": 16,
    }.items():
        monkeypatch.setattr(f"mc_modules.checkpoint.{name}", value)
    monkeypatch.setattr("mc_modules.store.table_store.TableStore.records.__defaults__", (16, True))
    monkeypatch.setattr("mc_modules.tables.moving._CHUNK_BYTES", 1)
