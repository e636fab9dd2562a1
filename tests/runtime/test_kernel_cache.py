import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

from jax_metal_ops.msl.cache import cache_folder, cached


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_METAL_OPS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_equal_inputs_build_once():
    assert cached(["a"], lambda: b"first") == b"first"
    assert cached(["a"], lambda: b"second") == b"first"
    assert cached(["b"], lambda: b"third") == b"third"


def test_a_damaged_entry_is_rebuilt(folder):
    cached(["a"], lambda: b"first")
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cached(["a"], lambda: b"again") == b"again"


def test_an_unusable_folder_warns_and_still_builds(folder):
    folder.write_text("a file is in the way")
    with pytest.warns(UserWarning, match="set JAX_METAL_OPS_CACHE"):
        assert cached(["a"], lambda: b"first") == b"first"


def test_a_full_folder_warns_and_keeps_nothing(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(UserWarning, match="File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (40, limits[1]))
        try:
            image = cached(["a"], lambda: bytes(100))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert image == bytes(100)
    assert list(folder.iterdir()) == []


def test_writers_that_race_leave_whole_entries(folder):
    def build(turn):
        return cached([str(turn // 16)], lambda: bytes([turn // 16]) * 100_000)

    with ThreadPoolExecutor(16) as threads:
        images = list(threads.map(build, range(64)))
    assert images == [bytes([turn // 16]) * 100_000 for turn in range(64)]
    assert len(list(folder.iterdir())) == 4


def test_a_tilde_is_the_home_folder_and_there_may_be_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_METAL_OPS_CACHE", "~/kernels")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "kernels"
    monkeypatch.delenv("HOME")
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    with pytest.warns(UserWarning, match="there is no home folder"):
        assert cached(["a"], lambda: b"first") == b"first"
    assert list(tmp_path.iterdir()) == []
