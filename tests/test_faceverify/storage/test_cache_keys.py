"""A cache key changes if and only if one of its inputs changes."""

import importlib.util
import os
import shutil
import sys

import pytest

from faceverify.detector_training.npd.pipeline import _compute_fingerprint
from faceverify.storage import hashing
from faceverify.storage.features import compute_image_digest
from faceverify.storage.hashing import get_file_signature, hash_constants, hash_files
from faceverify.storage.step_cache import Cost, Step, hash_step_inputs


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a").write_bytes(b"aaaa")
    return tmp_path / "a"


def overwrite_preserving_size_and_mtime(path):
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # the kernel's clock advances in steps
        path.write_bytes(b"b" * status.st_size)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("compute_key", [hash_files, _compute_fingerprint, lambda paths: get_file_signature(paths[0])])
def test_cache_key_detects_change_with_same_size_and_mtime(path, compute_key):
    before = compute_key([path])
    assert compute_key([path]) == before
    overwrite_preserving_size_and_mtime(path)
    assert compute_key([path]) != before


def test_hash_files_ignores_path(path, tmp_path):
    assert hash_files([shutil.copyfile(path, tmp_path / "copy")]) == hash_files([path])


def test_saved_hashes_avoid_reading_unchanged_files(path, tmp_path, monkeypatch):
    expected = hash_files([path])
    hashing.save_file_hashes(tmp_path / "hashes.json")
    monkeypatch.setattr(hashing, "_content_hashes", {})
    monkeypatch.delattr(hashing, "_hash_file")
    hashing.load_file_hashes(tmp_path / "hashes.json")
    assert hash_files([path]) == expected


def test_hash_constants_depends_on_numbers_only(tmp_path, monkeypatch):
    def hash_source_code(name, text):
        path = tmp_path / f"{name}.py"
        path.write_text(text)
        spec = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, name, module)
        spec.loader.exec_module(module)
        return hash_constants(module)

    original = hash_source_code("original", "GAIN = 2\ndef scale(x): return x * 0.5")
    assert hash_source_code("renamed", "FACTOR = 2  # note\ndef multiply(y): return y * 0.5") == original
    assert hash_source_code("constant", "GAIN = 3\ndef scale(x): return x * 0.5") != original
    assert hash_source_code("literal", "GAIN = 2\ndef scale(x): return x * 0.6") != original


def test_expensive_step_archives_outdated_outputs(tmp_path):
    def create_step(version):
        def write_weights(directory):
            assert not (directory / "weights").exists()
            (directory / "weights").write_text(version)
            return {}

        return Step(
            prefix=tmp_path / "net",
            inputs={},
            outputs=("weights",),
            write_outputs=write_weights,
            cost=Cost(),
            get_dependencies=lambda: version,
            is_expensive=True,
        )

    create_step("old").run()
    assert create_step("old").is_done() and not create_step("new").is_done()
    create_step("new").run()
    assert create_step("new").is_done()
    assert (tmp_path / "earlier-1/weights").read_text() == "old"


def test_stored_hashes_match_version_1(path):
    assert hash_step_inputs({"b": 1, "a": [2]}).startswith("96e82480800ff85c")
    assert hashing.hash_output(path).startswith("ed968e840d10d2d3")
    assert compute_image_digest(path) == 7043161051104720097
