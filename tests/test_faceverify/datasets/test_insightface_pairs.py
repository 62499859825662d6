import pickle
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from faceverify.datasets.pair_sets.insightface import read_packed_pairs
from faceverify.errors import InputError
from faceverify.evaluation.cross_validation import plan_splits

RNG = np.random.default_rng(0)
DISTINCT_IMAGES = [bytes(range(256)) + RNG.bytes(50) for _ in range(150)]
IMAGES = [DISTINCT_IMAGES[n] for n in RNG.integers(0, 150, 86)]
LABELS = [n % 2 == 0 for n in range(43)]


@pytest.fixture
def read_pack(tmp_path):
    def read_pack(content):
        (tmp_path / "p.bin").write_bytes(content)
        return read_packed_pairs(tmp_path / "p.bin")

    return read_pack


def assert_pack_has_expected_pairs(pack):
    pairs = pack.pairs
    order = np.column_stack([pairs.first, pairs.second]).ravel()
    assert [pack.images[pairs.images[image]] for image in order] == IMAGES
    assert pairs.same.tolist() == LABELS and len(pack.images) == len(set(IMAGES)) < len(IMAGES)


@pytest.mark.parametrize("protocol", range(6))
def test_reader_accepts_python_3_pickles(read_pack, protocol):
    arrays = [np.frombuffer(image, np.uint8) for image in IMAGES]
    for images in (IMAGES, list(map(bytearray, IMAGES)), arrays, [array.copy()[:, None] for array in arrays]):
        for labels in (LABELS, list(map(int, LABELS)), np.array(LABELS), np.array(LABELS, int), list(np.array(LABELS))):
            assert_pack_has_expected_pairs(read_pack(pickle.dumps((images, labels), protocol)))


def pickle_python_2_string(content):
    return b"T" + struct.pack("<i", len(content)) + content


def pickle_python_2_array(content):
    return (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01M"
        + struct.pack("<H", len(content))
        + b"K\x01\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89"
        + pickle_python_2_string(content)
        + b"tb"
    )


@pytest.mark.filterwarnings("ignore:numpy.core", "ignore:dtype")
@pytest.mark.parametrize(
    "pickle_image",
    [pickle_python_2_string, pickle_python_2_array, lambda content: b"S%s\n" % repr(content)[1:].encode()],
)
def test_reader_accepts_python_2_pickles(read_pack, pickle_image):
    content = (
        b"((" + b"".join(map(pickle_image, IMAGES)) + b"l(" + b"".join(b"I0%d\n" % label for label in LABELS) + b"lt."
    )
    assert list(map(bytes, pickle.loads(content, encoding="bytes")[0])) == IMAGES
    assert_pack_has_expected_pairs(read_pack(content))


def test_folds_are_consecutive_and_disjoint_from_fitting_images(read_pack):
    from sklearn.model_selection import KFold

    pairs = read_pack(pickle.dumps((IMAGES, LABELS))).pairs
    for fold, (_, test_indices) in enumerate(KFold(10).split(LABELS)):
        assert np.array_equal(np.flatnonzero(pairs.fold == fold), test_indices)
    shared_image_count = 0
    for supervised in (False, True):
        for fold, split in enumerate(plan_splits(pairs, supervised)):
            test_indices = pairs.get_image_indices(pairs.fold == fold)
            assert not np.isin(test_indices, [*split.fit_images, *pairs.get_image_indices(split.threshold_pairs)]).any()
            shared_image_count += np.isin(test_indices, pairs.get_image_indices(pairs.fold != fold)).sum()
    assert shared_image_count


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("protocol", range(6))
def test_reader_executes_no_code(read_pack, tmp_path, protocol):
    content = pickle.dumps(([FileCreator(tmp_path / "ran"), *IMAGES[1:]], LABELS), protocol)
    with pytest.raises(InputError, match=r"p\.bin is not an InsightFace pack: it references .*no code was executed"):
        read_pack(content)
    assert not (tmp_path / "ran").exists()
    pickle.loads(content)
    assert (tmp_path / "ran").exists()


LARGE_LENGTH = struct.pack("<I", 1 << 28)


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x02]r" + LARGE_LENGTH + b".",
        b"\x80\x03B" + LARGE_LENGTH + b"x.",
        b"\x80\x05\x96" + LARGE_LENGTH + bytes(4) + b"x.",
        b"\x80\x04\x95" + LARGE_LENGTH + bytes(4) + b"].",
        b"((cbuiltins\nbytearray\nJ" + LARGE_LENGTH + b"\x85R" + b"U\x01x" * 39 + b"l(" + b"\x88" * 20 + b"lt.",
        b"cnumpy\nndarray\nJ" + LARGE_LENGTH + b"\x85R.",
        b"]" * 2_000_000 + b".",
        b"((U\x01xq\x00" + b"h\x00" * 99_999 + b"l(" + b"\x88" * 50_000 + b"lt.",
    ],
    ids=["memo", "bytes", "bytearray", "frame", "zeros", "array", "lists", "pairs"],
)
def test_reader_bounds_memory_by_file_size(read_pack, content):
    tracemalloc.start()
    try:
        with pytest.raises(InputError):
            read_pack(content)
        assert tracemalloc.get_traced_memory()[1] < (16 << 20) + 4 * len(content)
    finally:
        tracemalloc.stop()


def test_reader_copies_shared_string_once(read_pack):
    prefix = b"c_codecs\nencode\nq\x00X" + struct.pack("<I", 1 << 20) + bytes(1 << 20) + b"Vlatin1\n\x86q\x01"
    content = prefix + b"((" + b"h\x00h\x01R" * 400 + b"l(" + b"\x88" * 200 + b"lt."
    tracemalloc.start()
    try:
        assert list(read_pack(content).images.values()) == [bytes(1 << 20)]
        assert tracemalloc.get_traced_memory()[1] < 5 * len(content)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("pickled_object", "message"),
    [
        ((IMAGES[1:], LABELS), "85 images, but 43 labels"),
        ((IMAGES, [2, *LABELS[1:]]), "label 0 is neither"),
        (([*IMAGES[1:], np.zeros(3, np.float32)], LABELS), "image 85 is neither"),
        ((IMAGES[:8], LABELS[:4]), "too few for 10 folds"),
        (IMAGES, "expected a pickle of a list of images and a list of labels"),
        ({"images": IMAGES}, "not a pickle of lists"),
    ],
)
def test_reader_rejects_pickle_with_invalid_structure(read_pack, pickled_object, message):
    with pytest.raises(InputError, match=message):
        read_pack(pickle.dumps(pickled_object))


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_reader_returns_pack_or_input_error_for_corrupt_file(read_pack, protocol):
    rng = np.random.default_rng(protocol)
    content = pickle.dumps(([np.full(2, n, np.uint8) for n in range(40)], list(np.array(LABELS[:20]))), protocol)
    for size in (0, *rng.integers(1, len(content), 20)):
        with pytest.raises(InputError, match="truncated"):
            read_pack(content[:size] if protocol else content[: content.rfind(b"\n", 0, size) + 1])
    error_count = 0
    for _ in range(200):
        corrupted = bytearray(content)
        corrupted[rng.integers(len(content))] = content[rng.integers(len(content))]
        try:
            read_pack(corrupted)
        except InputError:
            error_count += 1
    assert error_count > 50
