"""Archives and a miniature LFW for the download tests."""

import hashlib
import io
import tarfile
import zipfile
from dataclasses import replace

import numpy as np

from faceverify.datasets.registry import DATASETS

PUBLISHED_DATASETS = dict(DATASETS)
HTML_PAGE = b"\n<!DOCTYPE html><title>Sign in</title>"
PAIRS = b"2\t1\nA\t1\t2\nA\t1\tB\t1\nC\t1\t2\nC\t1\tD\t1\n"
_NOISE = np.random.default_rng(0).bytes(20_000)
LFW_IMAGES = {f"lfw/{name}/{name}_000{i}.jpg": _NOISE[i:] + name.encode() for name in "ABCD" for i in (1, 2)}


def create_tar(files, mode="w"):
    """Return a tar archive of `files`, whose values are contents or (member type, link target)."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as tar_file:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                member.type, member.linkname = content
                content = b""
            member.size = len(content)
            member.mode = 0o4777
            tar_file.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def create_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as zip_file:
        for name, content in files.items():
            zip_file.writestr(name, content)
    return buffer.getvalue()


ARCHIVE = create_tar(LFW_IMAGES, "w:gz")


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def register_dataset(name, contents, counts, base_urls=()):
    """Replace the files of the registry entry `name` by `contents`. The fixture `offline` restores the entry."""
    files = []
    for file in PUBLISHED_DATASETS[name].files:
        if file.name in contents:
            checksum = file.checksum and f"sha256:{hashlib.sha256(contents[file.name]).hexdigest()}"
            files.append(replace(file, checksum=checksum, urls=tuple(f"{url}/{file.name}" for url in base_urls)))
    DATASETS[name] = replace(PUBLISHED_DATASETS[name], files=tuple(files), counts=counts)


def register_lfw(*base_urls):
    counts = {"images": 8, "identities": 4, "pairs": 4}
    register_dataset("lfw", {"lfw.tgz": ARCHIVE, "pairs.txt": PAIRS}, counts, base_urls)


def assert_contains_only_lfw(directory):
    assert [path.name for path in directory.iterdir()] == ["lfw"]
    assert read_files(directory / "lfw") == LFW_IMAGES | {"pairs.txt": PAIRS}
