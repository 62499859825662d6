import lzma
import tracemalloc

import cv2
import numpy as np
import pytest
from PIL import Image

from caffe.formats import database
from caffe.proto import caffe_pb2 as pb
from faceverify.datasets.training_sets import celeba, ms_celeb
from faceverify.datasets.training_sets.formats import open_dataset
from faceverify.errors import InputError
from faceverify.preparation import lmdb_writer
from support.image_datasets import read_records, run_prepare_data, write_image_directory, write_random_image, write_text
from support.packed_datasets import (
    MAGIC,
    create_png,
    create_random_image,
    encode_png,
    encode_recordio_payload,
    format_tsv_row,
    read_class_names,
    read_preparation_record,
    read_stored_images,
    write_recordio,
    write_tsv,
)

LIST_ENTRIES = {
    "Zoë Ball/a 1.png": "7",
    "Zoë Ball/b, 2.png": "7",
    "O'Neil; Jr/1.png": "1000",
    "O'Neil; Jr/2.png": "1000",
}


def format_lines(template):
    return "".join(template.format(*entry) for entry in LIST_ENTRIES.items())


@pytest.fixture
def write_list(tmp_path):
    for seed, name in enumerate(LIST_ENTRIES):
        write_random_image(tmp_path / "images" / name, seed)
    return lambda text: write_text(tmp_path / "train.txt", text)


@pytest.mark.parametrize(
    "text",
    [
        format_lines("{} {}\n"),
        "\ufeff" + format_lines("{}\t{}\r\n\r\n"),
        "Faces of 2016 (all)\n\npath,label\n" + format_lines('"{}",{}\n') + ",\n",
        format_lines('"{}";"{}";\n'),
        format_lines("  ./{} ,  {}.0 \r"),
        format_lines("{} 00{}\n").replace("/", "\\").rstrip(),
        format_lines("{} {}\n") * 2,
    ],
)
def test_list_reader_accepts_format_variants(write_list, tmp_path, text):
    source = open_dataset(write_list(text), root=tmp_path / "images")
    assert (source.labels_by_image_name, source.image_count) == (LIST_ENTRIES, 4)


def test_prepare_data_renumbers_labels_and_skips_missing_image(write_list, tmp_path, capsys):
    path = write_list(format_lines("images/{} {}\n") + "images/absent.png 3\n")
    output_directory = run_prepare_data(path, tmp_path / "out")
    images = read_stored_images(output_directory)
    assert {name.removeprefix("images/"): label for name, (label, _) in images.items()} == LIST_ENTRIES
    assert {label for _, label, _ in read_records(output_directory / "train_lmdb")} == {0, 1}
    assert read_preparation_record(output_directory)["skipped"] == ["images/absent.png"]
    assert "absent.png: No such file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("c.png", "expected an image"),
        ("c.png,1,200", "expected an image"),
        ("c.png x", "must be an integer"),
        ("c.png -1", "negative"),
        ("Zoë Ball/a 1.png 8", "line 1"),
    ],
)
def test_list_reader_reports_invalid_line(write_list, tmp_path, line, message):
    with pytest.raises(InputError, match=rf"train\.txt:5: .*{message}"):
        open_dataset(write_list(format_lines("{} {}\n") + line), root=tmp_path / "images")


def test_prepare_data_rejects_inapplicable_options(write_list, tmp_path):
    path = write_list(format_lines("{} {}\n"))
    root = tmp_path / "images"
    for source, options, message in [
        (path, [], "set --root"),
        (root, ["--root", root], "--root is for a list"),
        (root, ["--partitions", "test"], "--partitions is for CelebA"),
        (root, ["--names", path], "pass a test set"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run_prepare_data(source, tmp_path / "out", *options)


@pytest.mark.parametrize("has_partition_list", [False, True])
def test_celeba_reader_includes_test_partition_only_on_request(tmp_path, has_partition_list):
    numbers = [1, 2, 3] if has_partition_list else [162_770, 182_637, 182_638]
    names = [write_random_image(tmp_path / "img_align_celeba" / f"{number:06d}.jpg").name for number in numbers]
    (tmp_path / "identity_CelebA.txt").write_text("".join(f"{name} {n + 5}\n" for n, name in enumerate(names)))
    if has_partition_list:
        (tmp_path / "list_eval_partition.txt").write_text("".join(f"{name} {n}\r\n" for n, name in enumerate(names)))
    assert list(open_dataset(tmp_path).labels_by_image_name) == names[:2]
    assert open_dataset(tmp_path).notes == ["images outside --partitions train,val: 1"]
    source = open_dataset(tmp_path / "identity_CelebA.txt", partitions=["val", "test"])
    assert list(source.labels_by_image_name) == names[1:]
    with pytest.raises(SystemExit, match=r"two or more identities .* has 1"):
        run_prepare_data(tmp_path, tmp_path / "out", "--partitions", "test")


def test_celeba_partition_bounds_match_published_list(faces):
    partitions = lzma.decompress((faces / "lists/celeba/list_eval_partition.txt.xz").read_bytes()).split()[1::2]
    assert partitions == sorted(partitions)
    assert (partitions.index(b"1"), partitions.index(b"2")) == celeba.LAST_IMAGE_NUMBERS


@pytest.mark.parametrize("name", [None, "Zoë"])
@pytest.mark.parametrize("start", ["", "\ufeff", "MID\tRank\tImageURL\tPageURL\tFaceID\tData\n"])
def test_ms_celeb_reader_accepts_both_formats(tmp_path, capsys, name, start):
    originals = [create_random_image(seed, (34, 34)) for seed in range(6)]
    rows = [format_tsv_row(f"m.0{seed % 2}", encode_png(pixels), name) for seed, pixels in enumerate(originals)]
    invalid_rows = ["\n", format_tsv_row("m.00", b"no image", name), "../x\tgarbage\n", rows[1][:-101]]
    path = write_tsv(tmp_path / "faces.tsv", [start, *rows, *invalid_rows])
    output_directory = run_prepare_data(path, tmp_path / "out")
    first_line = 1 + start.count("\n")
    images = read_stored_images(output_directory)
    assert len(images) == 6
    for seed, pixels in enumerate(originals):
        label, stored_pixels = images[f"m.0{seed % 2}/{first_line + seed}"]
        assert label == f"m.0{seed % 2}" and np.array_equal(stored_pixels, pixels)
    errors = capsys.readouterr().err
    assert len(read_preparation_record(output_directory)["skipped"]) == 3
    assert all(errors.count(f"faces.tsv:{first_line + line}: ") == 1 for line in (7, 8, 9))


def test_ms_celeb_reader_uses_only_plausible_rectangles(tmp_path, capsys):
    image = np.zeros((250, 250, 3), np.uint8)  # LFW's size by coincidence
    image[85:215, 35:165] = 200

    def prepare_face(rectangle, detector="none"):
        rows = [format_tsv_row(f"m.0{n % 2}", encode_png(image), rectangle=rectangle) for n in range(4)]
        source = write_tsv(tmp_path / "faces.tsv", rows)
        return read_stored_images(run_prepare_data(source, tmp_path / "out", "--detector", detector))["m.00/1"][1]

    assert (prepare_face((0.2, 0.4, 0.6, 0.8), "npd") == 200).all()
    assert "4 missed by the detector" in capsys.readouterr().out
    assert (prepare_face((0.2, 0.4, 0.6, 0.8)) == 200).all()
    assert "4 cropped to the annotated rectangle" in capsys.readouterr().out
    for rectangle in [(0.3, 0.1, 0.6, 0.7), (0, 0, 0.3, 0.3), (float("nan"),) * 4, (0, 0, float("inf"), 1)]:
        assert np.array_equal(prepare_face(rectangle), cv2.resize(image, (34, 34), interpolation=cv2.INTER_AREA))
        assert "rectangles do not fit" in capsys.readouterr().out


def test_ms_celeb_reader_rejects_overlong_line(tmp_path, monkeypatch):
    monkeypatch.setattr(ms_celeb, "MAX_ROW_BYTES", 1 << 20)
    with pytest.raises(InputError, match=r"tsv:2: the line is over the limit of 1 MiB"):
        open_dataset(write_tsv(tmp_path / "a.tsv", [format_tsv_row("m.01", create_png(0)), "x" * (2 << 20)]))


def test_ms_celeb_index_uses_few_bytes_per_image(tmp_path):
    path = write_tsv(tmp_path / "a.tsv", [format_tsv_row(f"m.0{n // 100}", bytes(300)) for n in range(20_000)])
    open_dataset(write_tsv(tmp_path / "warm.tsv", [format_tsv_row("m.01", bytes(300))]))
    tracemalloc.start()
    source = open_dataset(path)
    retained_bytes, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert source.image_count == 20_000 and retained_bytes < 30 * 20_000 and peak_bytes < path.stat().st_size / 3


@pytest.mark.parametrize("has_header", [False, True])
@pytest.mark.parametrize("has_label_array", [False, True])
def test_recordio_reader_joins_split_records(tmp_path, has_header, has_label_array):
    originals = [create_random_image(seed, (34, 34)) for seed in range(6)]
    for seed, pixels in enumerate(originals):  # in a BMP, pixels equal to the magic number are stored verbatim
        pixels[5].reshape(-1)[seed % 4 :][:12] = list(MAGIC * 3)
    contents = [cv2.imencode(".bmp", pixels)[1].tobytes() for pixels in originals]
    payloads = {}
    for seed, content in enumerate(contents):
        labels = [seed % 2 * 9, 1] if has_label_array else seed % 2 * 9
        payloads[seed + has_header] = encode_recordio_payload(labels, content, 0xCED7230A if seed > 3 else 0)
    if has_header:
        payloads |= {key: encode_recordio_payload(keys) for key, keys in [(0, [7, 9]), (7, [1, 4]), (8, [4, 7])]}
    directory = write_recordio(tmp_path / "pack", payloads)
    assert any(content not in (directory / "train.rec").read_bytes() for content in contents)
    output_directory = run_prepare_data(directory, tmp_path / "out")
    images = read_stored_images(output_directory)
    assert (len(images), read_class_names(output_directory)) == (6, ["0", "9"])
    assert read_preparation_record(output_directory)["skipped"] == []
    assert all(np.array_equal(images[f"{n % 2 * 9}/{n + has_header}"][1], pixels) for n, pixels in enumerate(originals))
    from_records, from_index = (open_dataset(directory / name) for name in ("train.rec", "train.idx"))
    assert from_records.labels_by_image_name == from_index.labels_by_image_name


def test_recordio_reader_reports_corruption(tmp_path, capsys):
    payloads = {key: encode_recordio_payload(key % 2, create_png(key)) for key in range(7)}
    payloads |= {4: encode_recordio_payload(0, b"junk"), 5: encode_recordio_payload(0.5, create_png(5))}
    directory = write_recordio(tmp_path / "pack", payloads)
    original_content = (directory / "train.rec").read_bytes()
    (directory / "train.rec").write_bytes(original_content[:-500])
    output_directory = run_prepare_data(directory, tmp_path / "out")
    assert read_preparation_record(output_directory)["skipped"] == ["(damaged)/5", "0/4", "0/6"]
    assert capsys.readouterr().err.count("train.rec: record") == 3
    (directory / "train.rec").write_bytes(original_content[: len(original_content) // 3])
    with pytest.raises(InputError, match=r"train\.idx:\d: .* truncated"):
        open_dataset(directory)
    (directory / "train.idx").write_text("")
    with pytest.raises(SystemExit, match=r"two or more identities .* has 0"):
        run_prepare_data(directory, tmp_path / "out")
    (directory / "train.idx").unlink()
    with pytest.raises(InputError, match=r"train\.idx is missing"):
        open_dataset(directory)


def test_recordio_reader_returns_image_or_input_error_for_mutated_file(tmp_path):
    write_recordio(tmp_path, {key: encode_recordio_payload([key, 1], create_png(key, (2, 2))) for key in range(4)})
    original = np.frombuffer((tmp_path / "train.rec").read_bytes(), np.uint8)
    rng = np.random.default_rng(0)
    error_count = 0
    for _ in range(60):
        corrupted = original.copy()
        corrupted[rng.integers(4, len(original), 8)] = rng.integers(0, 256, 8)
        (tmp_path / "train.rec").write_bytes(corrupted.tobytes())
        source = open_dataset(tmp_path)
        for image in range(source.image_count):
            try:
                assert source.load_image(image).pixels.shape == (2, 2, 3)
            except InputError as error:
                error_count += "train.rec: record" in str(error)
    assert error_count


def test_prepare_data_stores_rotated_grey_and_cmyk_images_as_upright_bgr(tmp_path):
    rows, columns = np.mgrid[:34, :34]
    image = Image.fromarray(np.dstack([rows * 7, columns * 3, 220 - rows - columns]).astype(np.uint8))
    directory = write_image_directory(tmp_path / "images", [2]) / "Zoë 李"
    directory.mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90).save(directory / "sideways.JPG", exif=exif, quality=95)
    image.convert("CMYK").save(directory / "print.png", "JPEG", quality=95)
    image.convert("L").save(directory / "grey.webp", lossless=True)
    for system_file in (".DS_Store", "._sideways.JPG", "Thumbs.db"):
        (directory / system_file).write_bytes(b"\0\1")
    output_directory = run_prepare_data(directory.parent, tmp_path / "out")
    images = read_stored_images(output_directory)
    assert (len(images), read_preparation_record(output_directory)["skipped"]) == (5, [])
    for name, expected in {"sideways.JPG": image, "print.png": image, "grey.webp": image.convert("L")}.items():
        assert np.abs(images[f"Zoë 李/{name}"][1][..., ::-1] - np.asarray(expected.convert("RGB"), int)).mean() < 2


def test_prepare_data_grows_lmdb_map(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "BYTES_PER_COMMIT", 1 << 16)
    output_directory = run_prepare_data(write_image_directory(tmp_path / "images", [40, 40]), tmp_path / "out")
    assert len(read_stored_images(output_directory)) == 80
    assert (output_directory / "train_lmdb/data.mdb").stat().st_size > 1 << 18


@pytest.mark.parametrize(("encoding", "start", "tolerance"), [("png", b"\x89PNG", 0), ("jpg", b"\xff\xd8", 4)])
def test_encoded_records_match_raw_pixels(tmp_path, encoding, start, tolerance):
    source = write_image_directory(tmp_path / "images", [3, 3])
    raw = read_records(run_prepare_data(source, tmp_path / "raw", "--input-size=96") / "train_lmdb")
    output_directory = run_prepare_data(source, tmp_path / "out", "--input-size=96", "--encode", encoding)
    encoded = database.open_database(output_directory / "train_lmdb")
    for (_, label, pixels), (_, value) in zip(raw, encoded.iterate_records(), strict=True):
        datum = pb.Datum.FromString(value)
        assert datum.encoded and datum.label == label and datum.data.startswith(start)
        assert cv2.absdiff(cv2.imdecode(np.frombuffer(datum.data, np.uint8), -1), pixels).mean() <= tolerance


@pytest.mark.parametrize("options", [[], ["--five-crops"]])
def test_prepare_data_rejects_insufficient_disk_space(tmp_path, monkeypatch, options):
    source = write_image_directory(tmp_path / "images", [10, 10])
    options = ["--input-size", "160", *options]
    reference = run_prepare_data(source, tmp_path / "reference", *options)
    size = sum(path.stat().st_size for path in reference.glob("*/data.mdb"))
    usage = lmdb_writer.shutil.disk_usage(tmp_path)
    monkeypatch.setattr(lmdb_writer.shutil, "disk_usage", lambda _: usage._replace(free=0.9 * size))
    with pytest.raises(SystemExit, match=r"20 raw images need .* --encode jpg"):
        run_prepare_data(source, tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()
    output_directory = run_prepare_data(source, tmp_path / "out", *options, "--encode", "jpg")
    assert read_preparation_record(output_directory)["train_images"] == 19
    monkeypatch.setattr(lmdb_writer.shutil, "disk_usage", lambda _: usage._replace(free=1.1 * size))
    run_prepare_data(source, tmp_path / "out", *options)
