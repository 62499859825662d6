"""Data layers: comparison with BVLC Caffe, sampling order, caching and error reporting."""

import itertools
from collections import Counter
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest

import caffe
from caffe.formats.arrays import array_to_datum, fill_blob
from caffe.formats.database import open_database, write_database
from caffe.formats.images import read_image
from caffe.layer_types import data
from caffe.proto import caffe_pb2 as pb
from support.bvlc import call_in_bvlc
from support.bvlc_comparison import assert_same_as_bvlc
from support.training import format_data_layer, write_datums, write_records


def format_lmdb_layer(source, transform="", tops='top: "data" top: "label"'):
    settings = f'data_param {{ source: "{source}" backend: LMDB batch_size: 4 }}'
    return f'type: "Data" {tops} transform_param {{ {transform} }} {settings}'


def format_list_layer(settings="", transform="", source="list.txt"):
    settings = f'image_data_param {{ source: "{source}" root_folder: "images/" batch_size: 4 {settings} }}'
    return f'type: "ImageData" top: "data" top: "label" transform_param {{ {transform} }} {settings}'


def format_hdf5_layer(settings=""):
    return f'type: "HDF5Data" top: "data" top: "label" hdf5_data_param {{ source: "h5.txt" batch_size: 4 {settings} }}'


CASES = {
    "raw": format_lmdb_layer("raw"),
    "no label": format_lmdb_layer("raw", tops='top: "data"'),
    "centre crop": format_lmdb_layer("raw", "crop_size: 5 scale: 0.1 mean_value: 10 mean_value: 20 mean_value: 30"),
    "one mean": format_lmdb_layer("raw", "mean_value: 99.5"),
    "mean file": format_lmdb_layer("raw", 'crop_size: 7 mean_file: "mean.binaryproto" scale: 2'),
    "floats": format_lmdb_layer("floats", "crop_size: 3 mean_value: 0.5"),
    "encoded": format_lmdb_layer("encoded", "crop_size: 6 mean_value: 100"),
    "forced grey": format_lmdb_layer("encoded", "force_gray: true"),
    "encoded grey": format_lmdb_layer("grey"),
    "forced colour": format_lmdb_layer("grey", "force_color: true"),
    "list": format_list_layer(transform="crop_size: 4 scale: 0.5"),
    "resized": format_list_layer("new_height: 14 new_width: 7"),
    "grey list": format_list_layer("is_color: false new_height: 5 new_width: 6"),
    "hdf5": format_hdf5_layer(),
}


def create_net(layer, phase=caffe.TEST):
    Path("one.prototxt").write_text(f'layer {{ name: "data" {layer} }}')
    return caffe.Net("one.prototxt", phase)


@pytest.fixture(scope="module", autouse=True)
def images(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("data"))
        rng = np.random.default_rng(0)
        images = rng.integers(0, 256, (7, 3, 10, 9), dtype=np.uint8)
        write_datums("raw", [array_to_datum(image, label) for label, image in enumerate(images)])
        write_datums("floats", [array_to_datum(image / 255, label) for label, image in enumerate(images)])
        for name, channels in (("encoded", slice(3)), ("grey", slice(1))):
            files = [cv2.imencode(".png", image[channels].transpose(1, 2, 0))[1].tobytes() for image in images]
            write_datums(name, [pb.Datum(data=file, encoded=True, label=label) for label, file in enumerate(files)])
        mean = fill_blob(pb.BlobProto(), rng.uniform(0, 255, (1, 3, 10, 9)))
        Path("mean.binaryproto").write_bytes(mean.SerializeToString())
        Path("images").mkdir()
        for label, image in enumerate(images):
            cv2.imwrite(f"images/image {label}.png", image.transpose(1, 2, 0))
        Path("list.txt").write_text("".join(f"image {label}.png {label}\n" for label in range(7)))
        for name, rows in (("a.h5", slice(5)), ("b.h5", slice(5, 7))):
            with h5py.File(name, "w") as file:
                file["data"], file["label"] = images[rows] / 3, np.arange(7)[rows]
        Path("h5.txt").write_text("a.h5\nb.h5\n")
        yield images


def read_five_batches(cases):
    results = {}
    for name, layer in cases.items():
        with open("case.prototxt", "w") as file:  # noqa: PTH123
            file.write('layer { name: "data" ' + layer + "}")
        net = caffe.Net("case.prototxt", caffe.TEST)
        results[name] = [{top: array.copy() for top, array in net.forward().items()} for _ in range(5)]
    return results


@pytest.fixture(scope="module")
def expected(bvlc_prefix):
    return call_in_bvlc(bvlc_prefix, read_five_batches, CASES)


@pytest.mark.parametrize("name", CASES)
def test_batches_match_bvlc(name, expected):
    for actual, reference in zip(read_five_batches({name: CASES[name]})[name], expected[name], strict=True):
        assert actual.keys() == reference.keys()
        for top in actual:
            np.testing.assert_allclose(actual[top], reference[top], rtol=1e-6, strict=True)


def collect_crops(pass_count):
    net = caffe.Net("one.prototxt", caffe.TRAIN)
    seen = set()
    for _ in range(pass_count):
        tops = net.forward()
        seen.update((label, crop.tobytes()) for label, crop in zip(tops["label"].tolist(), tops["data"]))  # noqa: B905
    return seen


def test_random_crops_and_mirrors_match_bvlc(bvlc_prefix):
    create_net(format_lmdb_layer("raw", 'crop_size: 8 mirror: true mean_file: "mean.binaryproto"'))
    caffe.set_random_seed(0)
    actual = collect_crops(500)
    assert len(actual) == 7 * 3 * 2 * 2  # images, row offsets, column offsets, mirroring
    assert actual == call_in_bvlc(bvlc_prefix, collect_crops, 1000)


def read_labels(net, pass_count):
    return [int(label) for _ in range(pass_count) for label in net.forward()["label"]]


@pytest.mark.parametrize(
    "layer", [format_list_layer("shuffle: true"), format_hdf5_layer("shuffle: true")], ids=["list", "hdf5"]
)
def test_shuffled_epoch_contains_every_sample_once(layer):
    caffe.set_random_seed(0)
    epochs = np.reshape(read_labels(create_net(layer), 14), (8, 7))
    assert (np.sort(epochs) == np.arange(7)).all()
    assert len(np.unique(epochs, axis=0)) > 4


@pytest.mark.parametrize(
    "layer",
    [format_lmdb_layer("raw"), format_list_layer("shuffle: true rand_skip: 5"), format_hdf5_layer("shuffle: true")],
)
def test_set_pass_count_reproduces_sequential_batches(layer):
    net = create_net(layer)
    labels = read_labels(net, 9)
    for pass_count in (5, 0, 8):
        net.graph.set_pass_count(pass_count)
        assert read_labels(net, 9 - pass_count) == labels[4 * pass_count :]


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(".png ", ".png\t").replace("\n", " \n\n"),
        lambda text: text.rstrip(),
    ],
)
def test_image_list_accepts_bom_and_whitespace_variants(rewrite):
    Path("saved.txt").write_bytes(rewrite(Path("list.txt").read_text()).encode())
    assert read_labels(create_net(format_list_layer(source="saved.txt")), 2) == [0, 1, 2, 3, 4, 5, 6, 0]


def test_image_list_error_reports_line_number():
    Path("bad.txt").write_text("image 0.png 0\n\nimage 1.png\n")
    with pytest.raises(caffe.CaffeError, match=r"bad\.txt, line 3"):
        create_net(format_list_layer(source="bad.txt"))


def test_corrupt_record_raises_only_in_affected_batch(images):
    datums = [array_to_datum(image, 0) for image in images]
    datums[5].height = 11
    write_datums("corrupt", datums)
    net = create_net(format_lmdb_layer("corrupt"))
    net.forward()
    for _ in range(2):
        with pytest.raises(caffe.CaffeError, match="corrupt: record 00000005"):
            net.forward()


def test_write_database_grows_map_and_replaces_atomically(tmp_path):
    def generate_records(record_count):
        yield from ((b"%04d" % index, bytes([index]) * (1 << 20)) for index in range(record_count))
        if record_count < 70:
            raise KeyboardInterrupt

    assert write_database(tmp_path / "big", generate_records(70)) == 70
    with pytest.raises(KeyboardInterrupt):
        write_database(tmp_path / "big", generate_records(40))
    first_bytes = [value[0] for _, value in itertools.islice(open_database(tmp_path / "big").iterate_records(67), 5)]
    assert first_bytes == [67, 68, 69]


def test_two_nets_share_one_lmdb(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_records()
    Path("net.prototxt").write_text(format_data_layer())
    first, second = (caffe.Net("net.prototxt", phase) for phase in (caffe.TRAIN, caffe.TEST))
    assert read_labels(first, 2) == read_labels(second, 2) == [0, 1, 2, 3, 4, 0, 1, 2]


RESHAPED_SOURCES = [
    format_data_layer(),
    'layer { name: "data" type: "DummyData" top: "data" dummy_data_param { data_filler { type: "gaussian" }'
    " shape { dim: 4 dim: 3 dim: 10 dim: 10 } } }",
    'layer { name: "data" type: "MemoryData" top: "data" top: "label"'
    " memory_data_param { batch_size: 4 channels: 3 height: 10 width: 10 } }",
]
POOLING = 'layer { name: "pool" type: "Pooling" bottom: "data" top: "pool" pooling_param { kernel_size: 2 stride: 2 } }'


def reshape_data_tops(paths):
    results = {}
    for path in paths:
        net = caffe.Net(path, caffe.TEST)
        net.blobs["data"].reshape(1, 3, 6, 6)
        net.reshape()
        results[path + " shapes"] = [net.blobs[name].data.shape for name in ("data", "pool")]
        net.blobs["data"].data.flat = range(108)
        results[path + " pooled"] = net.forward(start="pool")["pool"].copy()
    net = caffe.Net(paths[0], caffe.TEST)
    net.blobs["data"].reshape(1, 3, 6, 6)
    net.reshape()
    results["full pass"] = net.forward()["pool"].copy()
    return results


def test_reshaped_data_top_matches_bvlc(bvlc_prefix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_records()
    paths = [f"{index}.prototxt" for index in range(len(RESHAPED_SOURCES))]
    for path, source in zip(paths, RESHAPED_SOURCES, strict=True):
        Path(path).write_text(source + POOLING)
    assert assert_same_as_bvlc(bvlc_prefix, reshape_data_tops, paths)["0.prototxt shapes"][0] == (1, 3, 6, 6)


@pytest.mark.parametrize("capacity", [0, 2, 5])
def test_image_cache_decodes_cached_images_once(tmp_path, monkeypatch, capacity):
    monkeypatch.chdir(tmp_path)
    images = np.random.default_rng(0).integers(0, 256, (5, 4, 6, 3), np.uint8)
    order = [0, 1, 0, 2, 3, 1, 4]
    for index, image in enumerate(images):
        cv2.imwrite(f"{index}.png", image)
    Path("list.txt").write_text("".join(f"{index}.png {line}\n" for line, index in enumerate(order)))
    read_counts = Counter()
    monkeypatch.setattr(data, "read_image", lambda path, *rest: read_counts.update([path]) or read_image(path, *rest))
    monkeypatch.setattr(data, "CACHE_BYTES", capacity * images[0].nbytes)
    # Absolute paths, because an earlier test's net may still be prefetching.
    settings = f'image_data_param {{ source: "list.txt" root_folder: "{tmp_path}/" batch_size: 1 }}'
    net = create_net(f'type: "ImageData" top: "data" top: "label" {settings}', caffe.TRAIN)
    for line, index in [*enumerate(order)] * 3:
        batch = net.forward()
        assert np.array_equal(batch["data"][0], images[index].transpose(2, 0, 1)) and batch["label"] == line
        batch["data"][...] = 0
    assert [index for index in range(5) if read_counts[f"{tmp_path}/{index}.png"] == 1] == list(range(capacity))


@pytest.mark.parametrize("chunk_size", [1, 3])
@pytest.mark.parametrize("source", ["raw", "encoded", "floats"])
def test_batches_are_independent_of_chunk_size_and_thread_count(monkeypatch, source, chunk_size):
    def read_batches():
        caffe.set_random_seed(0)
        net = create_net(format_lmdb_layer(source, "crop_size: 3 mirror: true"), caffe.TRAIN)
        return [{name: top.copy() for name, top in net.forward().items()} for _ in range(8)]

    expected = read_batches()
    monkeypatch.setattr(data, "CHUNK_SIZE", chunk_size)
    monkeypatch.setattr(data, "count_available_cores", lambda: 5)
    np.testing.assert_equal(read_batches(), expected)


def test_images_of_different_shapes_in_separate_chunks_are_rejected(monkeypatch, tmp_path):
    monkeypatch.setattr(data, "CHUNK_SIZE", 2)
    write_datums(tmp_path / "db", (array_to_datum(np.zeros((1, size, 2), np.uint8)) for size in (2, 2, 3, 3)))
    with pytest.raises(caffe.CaffeError, match=r"differ in shape: \[\(1, 2, 2\), \(1, 3, 2\)\]"):
        create_net(format_lmdb_layer(tmp_path / "db")).forward()
