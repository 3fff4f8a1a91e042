"""Tests of temporary files, locks and journals."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import numpy as np
import pytest
from PIL import Image

import camoquant
from camoquant._utils.errors import ArtifactError
from camoquant._utils.files import prepare_output, write_files
from camoquant._utils.storage import locks
from camoquant._utils.storage.journal import complete_commits
from camoquant._utils.storage.temporary import (
    JOURNAL_FILENAME,
    create_scratch_directory,
    create_temporary_file,
    generate_temporary_name,
)
from camoquant._utils.storage.transaction import open_transaction
from camoquant.serialization.calibrated_directory import lock_calibrated_directory
from support.crashes import kill_at_every_write, read_tree


def test_concurrent_writes_and_cleanups_keep_each_content(tmp_path):
    def write_numbered_file(index):
        prepare_output(path := tmp_path / str(index))
        write_files({path: path.name.encode() * 100})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write_numbered_file, range(300)))
    assert read_tree(tmp_path) == {str(index): str(index).encode() * 100 for index in range(300)}


def test_concurrent_predictions_into_one_directory_are_all_correct(tiny_onnx_files, synthetic_dataset, tmp_path):
    expected = camoquant.predict(tiny_onnx_files["fp32"], synthetic_dataset, tmp_path / "serial").masks
    image_paths = sorted((synthetic_dataset / "Imgs").iterdir())
    with ThreadPoolExecutor(3) as pool:
        results = list(
            pool.map(camoquant.predict, repeat(tiny_onnx_files["fp32"]), image_paths, repeat(tmp_path / "parallel"))
        )
    assert len(list((tmp_path / "parallel").iterdir())) == len(image_paths)
    for path, result in zip(expected, results, strict=True):
        assert np.abs(np.int16(Image.open(path)) - np.int16(Image.open(result.masks[0]))).max() <= 1


def test_killed_write_keeps_content_and_mode_and_is_cleaned_up(tmp_path):
    (initial_directory := tmp_path / "initial").mkdir()
    (initial_directory / "mask.png").write_bytes(b"old")
    (initial_directory / "mask.png").chmod(0o600)
    (initial_directory / ".1234.0.partial").write_bytes(b"left by release 0.4")
    observed_contents = set()
    for directory in kill_at_every_write(
        lambda root_directory: write_files({root_directory / "mask.png": b"new"}), initial_directory
    ):
        prepare_output(path := directory / "mask.png")
        assert list(directory.iterdir()) == [path] and path.stat().st_mode & 0o777 == 0o600
        observed_contents.add(path.read_bytes())
    assert observed_contents == {b"old", b"new"}


def test_cleanup_preserves_active_temporary_files_and_user_files(tmp_path):
    (tmp_path / "download.partial").touch()
    with create_temporary_file(tmp_path), open_transaction([tmp_path / "result"]) as transaction:
        transaction.stage_bytes(tmp_path / "result", b"new")
        expected = read_tree(tmp_path)
        prepare_output(tmp_path / "other")
        assert read_tree(tmp_path) == expected
    assert read_tree(tmp_path) == {"download.partial": b""}


def test_scratch_directory_of_killed_run_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / generate_temporary_name() / "model").mkdir(parents=True)
    with create_scratch_directory() as scratch_directory:
        assert [path for path in tmp_path.iterdir() if path.is_dir()] == [scratch_directory]
    assert read_tree(tmp_path) == {}


def test_lock_is_reentrant_and_excludes_other_threads_through_symlinks(tmp_path, monkeypatch):
    def acquire_lock(directory):
        with lock_calibrated_directory(directory):
            return True

    monkeypatch.setattr(locks, "OUTPUT_TIMEOUT_SECONDS", 0)
    (tmp_path / "link").symlink_to(tmp_path / "calibrated")
    with ThreadPoolExecutor(1) as pool:
        with lock_calibrated_directory(tmp_path / "calibrated"):
            assert acquire_lock(tmp_path / "calibrated")
            with pytest.raises(ArtifactError, match="Another camoquant run is writing"):
                pool.submit(acquire_lock, tmp_path / "link").result()
        assert pool.submit(acquire_lock, tmp_path / "calibrated").result()
    assert read_tree(tmp_path) == {"link": None}


def test_lock_stays_exclusive_although_its_file_is_deleted(tmp_path, monkeypatch):
    def increment_counter(_):
        with locks.lock_output(counter_path):
            counter_path.write_text(str(int(counter_path.read_text()) + 1))

    monkeypatch.setattr(locks, "OUTPUT_TIMEOUT_SECONDS", 60)
    (counter_path := tmp_path / "counter").write_text("0")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_counter, range(100)))
    assert read_tree(tmp_path) == {"counter": b"100"}


def test_commit_flushes_each_file_before_its_rename(tmp_path, monkeypatch):
    flushed_inodes = []
    path = tmp_path / "result"
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: path.exists() or flushed_inodes.append(os.fstat(descriptor).st_ino)
    )
    with open_transaction([path]) as transaction:
        transaction.stage_bytes(path, b"new")
        transaction.commit([path])
    assert path.stat().st_ino in flushed_inodes


def test_journal_cannot_name_a_file_outside_its_directory(tmp_path):
    (tmp_path / "notes.txt").touch()
    (staging_directory := tmp_path / "downloaded" / generate_temporary_name()).mkdir(parents=True)
    (staging_directory / JOURNAL_FILENAME).write_text(
        json.dumps({"directories": ["."], "removals": ["../notes.txt"], "renames": []})
    )
    with pytest.raises(ArtifactError, match=r"expected a file name.*\.\./notes\.txt"):
        complete_commits(staging_directory.parent)
    assert (tmp_path / "notes.txt").exists()
