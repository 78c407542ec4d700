"""Converted weights on disk."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import psutil
import pytest

from berth.inference.executors.cpu import weight_cache
from tests.support import checkpoints
from tests.support.engines import compute_all_logits, load_executor
from tests.support.servers import run_server


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BERTH_WEIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def logits(folder):
    return compute_all_logits(load_executor(folder, "int8"), [1, 2, 3])


def test_a_second_start_reads_no_matrix(folder, cache, monkeypatch):
    first = logits(folder)
    with mock.patch.object(weight_cache.Wanted, "pieces", side_effect=AssertionError):
        np.testing.assert_array_equal(logits(folder), first)
    monkeypatch.setenv("BERTH_WEIGHT_CACHE", "off")
    np.testing.assert_array_equal(logits(folder), first)


def test_changed_weights_or_a_new_format_replace_the_file(folder, cache, monkeypatch):
    before = logits(folder)
    checkpoints.write_random(folder, "llama", {"attention_bias": False, "mlp_bias": True})
    assert not np.array_equal(logits(folder), before)
    (path,) = cache.glob("*.weights")
    monkeypatch.setattr(weight_cache, "_FORMAT", 0)
    logits(folder)
    assert len(list(cache.glob("*.weights"))) == 1 and not path.exists()


@pytest.mark.parametrize("kept", [slice(0), slice(5), slice(-1), slice(4096, None)])
def test_a_damaged_file_is_made_again(folder, cache, kept):
    expected = logits(folder)
    (path,) = cache.glob("*.weights")
    whole = path.read_bytes()
    path.unlink()
    path.write_bytes(whole[kept])
    np.testing.assert_array_equal(logits(folder), expected)
    assert path.read_bytes() == whole


def test_a_full_disk_costs_a_warning(folder, cache, capsys):
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))):
        found = logits(folder)
    assert "No space left" in capsys.readouterr().err
    assert [path.suffix for path in cache.iterdir()] in ([], [".lock"])
    np.testing.assert_array_equal(found, logits(folder))


def test_files_of_deleted_models_go(folder, cache, random_checkpoint):
    logits(folder)
    folder.rename(folder.with_name("moved"))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(logits, [random_checkpoint("qwen2")] * 3))
    assert len(list(cache.glob("*.weights"))) == 1


def test_replicas_convert_once_and_map_one_file(folder, cache):
    with run_server(folder, "--replicas", 2) as server:
        pids = [replica["pid"] for replica in server.all_ready()]
        (path,) = cache.glob("*.weights")
        for pid in pids:
            assert str(path) in [each.path for each in psutil.Process(pid).memory_maps()]
        assert server.log.count("Converting the weights") == 1
