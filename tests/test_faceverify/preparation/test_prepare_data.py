import itertools
import json
import shlex
import subprocess
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from caffe.formats import database
from caffe.formats.prototxt import read_prototxt
from caffe.proto import caffe_pb2 as pb
from faceverify.cli import main
from faceverify.config import NetShape
from faceverify.datasets.training_sets.formats import open_dataset
from support.image_datasets import SMALL_NET, read_records, run_prepare_data, write_image_directory, write_random_image


@pytest.fixture
def source(tmp_path):
    return write_image_directory(tmp_path / "images", [10, 10, 10, 10])


def read_labels(output_directory):
    return dict(line.split("\t") for line in (output_directory / "labels.txt").read_text(encoding="utf-8").splitlines())


def read_tree(directory):
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize("seed", range(4))
def test_prepare_data_stores_each_readable_image_once(tmp_path, capsys, seed):
    rng = np.random.default_rng(seed)
    source = write_image_directory(tmp_path / "images", rng.integers(1, 6, 40))
    names = sorted(path.relative_to(source).as_posix() for path in source.glob("*/*"))
    corrupt = sorted(rng.choice(names, 35, replace=False))
    for name in corrupt:
        (source / name).write_bytes(b"corrupt")
    output_directory = run_prepare_data(source, tmp_path / "out", "--seed", str(seed))
    train, val = read_records(output_directory / "train_lmdb"), read_records(output_directory / "val_lmdb")
    labels = read_labels(output_directory)
    assert sorted([name for name, _, _ in train + val] + corrupt) == names
    assert round(0.05 * len(train + val)) <= len(val) <= round(0.05 * len(names))  # fixed before reading
    assert all(labels[str(label)] == name.split("/")[0] for name, label, _ in train + val)
    assert {label for _, label, _ in train} == set(range(len(labels)))
    assert [label for _, label, _ in train] != sorted(label for _, label, _ in train)
    assert json.loads((output_directory / "preparation.json").read_text())["skipped"] == corrupt
    output = capsys.readouterr()
    assert all(output.err.count(name) == 1 for name in corrupt)
    assert "skipped 35 unreadable" in output.out
    net = read_prototxt(output_directory / "vgg_train_val.prototxt", pb.NetParameter())
    assert net.layer[-3].inner_product_param.num_output == len(labels)


def test_prepare_data_defaults_match_published_solver_settings(source, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(["prepare_data", "--images", "images"])
    assert {pixels.shape for _, _, pixels in read_records("data/train_lmdb")} == {(170, 170, 3)}
    assert len(read_records("data/val_lmdb")) == 2
    assert "prototxt/cbvgg_solver.prototxt, also runs" in capsys.readouterr().out
    monkeypatch.setattr(NetShape, "classes", 3)
    main(["prepare_data", "images"])
    assert "only 3 classes, too few" in capsys.readouterr().out


def test_seed_determines_record_order(source, tmp_path):
    outputs = [
        run_prepare_data(source, tmp_path / name, "--seed", seed) for name, seed in zip("abc", "112", strict=True)
    ]
    first, repeated, other = ([name for name, _, _ in read_records(path / "train_lmdb")] for path in outputs)
    assert first == repeated != other


def test_five_crops_are_stored_in_separate_passes(source, tmp_path):
    single_crop = run_prepare_data(source, tmp_path / "single")
    five_crops = run_prepare_data(source, tmp_path / "five", "--five-crops")
    crops_by_name = defaultdict(list)
    for position, (name, _, pixels) in enumerate(read_records(five_crops / "train_lmdb")):
        crops_by_name[name].append((position, pixels.tobytes()))
    for name, _, pixels in read_records(single_crop / "train_lmdb"):
        positions, crops = zip(*crops_by_name.pop(name), strict=True)
        assert list(np.diff(positions)) == [38] * 4
        origins = [(0, 0), (0, 2), (2, 0), (2, 2), (1, 1)]
        assert set(crops) == {pixels[top : top + 32, left : left + 32].tobytes() for top, left in origins}
    assert not crops_by_name


@pytest.mark.parametrize("options", [[], ["--five-crops"], ["--encode", "jpg"], ["--encode", "png", "--five-crops"]])
def test_bvlc_caffe_runs_printed_command_from_other_directory(bvlc_prefix, source, tmp_path, capsys, options):
    output_directory = run_prepare_data(source, tmp_path / 'Zoë\'s "faces" $HOME', "--epochs", "2", *options)
    train, extract = (shlex.split(line) for line in capsys.readouterr().out.splitlines() if line.startswith("  "))
    solver = output_directory / "cbvgg_solver.prototxt"
    solver.write_bytes(solver.read_bytes().replace(b"solver_mode: GPU", b"solver_mode: CPU"))
    log = subprocess.run([bvlc_prefix / "bin" / train[0], *train[1:]], cwd=source, capture_output=True, check=True)
    assert b"Test net output #0: accuracy" in log.stderr
    assert all(Path(extract[extract.index(flag) + 1]).is_file() for flag in ("--model", "--weights"))


def test_minimal_dataset_has_validation_image(tmp_path):
    output_directory = run_prepare_data(write_image_directory(tmp_path / "images", [1, 2]), tmp_path / "out")
    assert [label for _, label, _ in read_records(output_directory / "val_lmdb")] == [1]


@pytest.mark.parametrize(
    ("counts", "message"),
    [([], "no such directory"), ([5], "only in .*p00"), ([1, 1, 1], "no identity .* has two readable")],
)
def test_prepare_data_rejects_insufficient_data(tmp_path, counts, message):
    with pytest.raises(SystemExit, match=message):
        run_prepare_data(write_image_directory(tmp_path / "images", counts), tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize("parts", [("train", "test"), ("Training_set", "val", "extra"), ("dev", "test")])
def test_prepare_data_rejects_split_directories(tmp_path, parts):
    for part in parts:
        write_image_directory(tmp_path / "split" / part, [2, 2])
    with pytest.raises(SystemExit, match=f"data splits .* such as .*split/{parts[0]}$"):
        run_prepare_data(tmp_path / "split", tmp_path / "out")


def test_directory_reader_accepts_val_and_dev_as_identities(tmp_path):
    for name in ("Ada", "Dev", "Val"):
        write_image_directory(tmp_path / name, [1, 1])
    assert sorted(open_dataset(tmp_path).identity_labels) == ["Ada", "Dev", "Val"]


@pytest.mark.parametrize("option", ["--epochs=0", "--epochs=nan", "--width=-1", "--input-size=8", "--detector=haar"])
def test_prepare_data_rejects_invalid_options(tmp_path, capsys, option):
    with pytest.raises(SystemExit):
        main(["prepare_data", str(tmp_path), *SMALL_NET, option])
    assert f"argument {option.split('=')[0]}: " in capsys.readouterr().err


def write_celeba(root, identities, images="img_align_celeba", lists=""):
    for number in (1, 2, 4):
        write_random_image(root / images / f"{number:06d}.jpg", number, (178, 218))
    (root / lists).mkdir(exist_ok=True)
    (root / lists / "identity_CelebA.txt").write_bytes(identities.encode())
    return root


IDENTITY_LIST = "000001.jpg 7\n000002.jpg 12\n000003.jpg 5\n000004.jpg 7\n"


@pytest.mark.parametrize(
    "text",
    [
        IDENTITY_LIST,
        "\ufeff" + IDENTITY_LIST.replace("\n", "\r\n\r\n"),
        "image_id,identity\n" + IDENTITY_LIST.replace(" ", ","),
        IDENTITY_LIST.replace(" ", "\t").replace("\n", ".0\n"),
    ],
)
def test_celeba_reader_accepts_format_variants(tmp_path, text):
    source = open_dataset(write_celeba(tmp_path, text))
    assert source.labels_by_image_name == {"000001.jpg": "7", "000002.jpg": "12", "000004.jpg": "7"}
    assert source.notes == ["images listed but absent: 1"]


@pytest.mark.parametrize("subdirectory", ["", "Img/img_align_celeba"])
def test_celeba_reader_accepts_published_layout(tmp_path, capsys, subdirectory):
    root = write_celeba(tmp_path / "CelebA", IDENTITY_LIST, images="Img/img_align_celeba", lists="Anno")
    output_directory = run_prepare_data(root / subdirectory, tmp_path / "out", "--detector=none")
    assert set(read_labels(output_directory).values()) == {"7", "12"}
    assert "3 cropped to CelebA's face box" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"), [("000005.jpg", "expected an image"), ("000005.jpg x", "an integer"), ("000001.jpg 8", "two")]
)
def test_celeba_reader_reports_invalid_line(tmp_path, line, message):
    with pytest.raises(SystemExit, match=rf"identity_CelebA\.txt:5: .*{message}"):
        run_prepare_data(write_celeba(tmp_path, IDENTITY_LIST + line), tmp_path / "out")


def interrupt_call(monkeypatch, target, function_name, call_number):
    original = getattr(target, function_name)
    calls = itertools.count()

    def call_or_interrupt(*arguments):
        if next(calls) == call_number:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(target, function_name, call_or_interrupt)


@pytest.mark.parametrize(
    "call", [(database, "_commit_records", 1), (Path, "rename", 0), (Path, "rename", 6), (Path, "rename", 19)]
)
def test_interrupted_run_preserves_previous_outputs(source, tmp_path, monkeypatch, call):
    output_directory = run_prepare_data(source, tmp_path / "out")
    expected = read_tree(output_directory)
    interrupt_call(monkeypatch, *call)
    with pytest.raises(SystemExit, match="130"):
        run_prepare_data(source, output_directory, "--seed", "1", "--fc", "8")
    actual = read_tree(output_directory)
    assert {path: content for path, content in actual.items() if path.parts[0] != ".unfinished"} == expected


def test_second_run_replaces_only_generated_files(source, tmp_path):
    output_directory = run_prepare_data(source, tmp_path / "out")
    user_path = write_random_image(output_directory / "user.png")
    weights = write_random_image(output_directory / "snapshots/cbvgg_iter_1.caffemodel").read_bytes()
    run_prepare_data(source, output_directory)
    assert read_tree(output_directory / "snapshots") == {Path("cbvgg_iter_1.caffemodel"): weights}
    tree = read_tree(output_directory)
    nets = {path: text for path, text in tree.items() if "deploy" in path.name or path.suffix == ".cascade"}
    run_prepare_data(write_image_directory(tmp_path / "others", [2, 2]), output_directory)
    assert (len(read_labels(output_directory)), len(read_records(output_directory / "train_lmdb"))) == (2, 3)
    assert user_path.exists() and not list(output_directory.glob("snapshots/*.caffemodel"))
    assert read_tree(output_directory / "snapshots/earlier-1") == {Path("cbvgg_iter_1.caffemodel"): weights} | nets
    assert not list(output_directory.glob(".*"))


@pytest.mark.parametrize("has_previous_run", [False, True])
@pytest.mark.parametrize(
    "name", ["labels.txt", "preparation.json", "cbvgg_solver.prototxt", "train_lmdb/data.mdb", "val_lmdb/notes.txt"]
)
def test_prepare_data_never_replaces_unrecorded_files(source, tmp_path, name, has_previous_run):
    output_directory = run_prepare_data(source, tmp_path / "out") if has_previous_run else tmp_path / "out"
    write_random_image(output_directory / name)
    expected = read_tree(output_directory)
    with pytest.raises(SystemExit, match=f"{name.split('/')[0]} .* would be replaced"):
        run_prepare_data(source, output_directory)
    assert read_tree(output_directory) == expected
