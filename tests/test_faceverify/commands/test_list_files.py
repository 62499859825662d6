"""Tests that the commands read benchmarks in other image formats, and escape names in tab-separated output."""

import csv
import io
import json
from pathlib import Path

import cv2
import pytest

import faceverify
from faceverify.cli import main
from faceverify.storage.text_rows import format_table, read_rows
from support.image_datasets import run_prepare_data, write_random_image

NAMES = ["=1+1", "@ada", "line\nbreak", "tab\tname"]


def parse_tsv(text):
    return list(csv.reader(io.StringIO(text, newline=""), dialect=csv.excel_tab))


def test_labels_file_escapes_names(tmp_path):
    for seed, name in enumerate(NAMES):
        for index in range(2):
            write_random_image(tmp_path / "source" / name / f"{index}.png", [seed, index])
    path = run_prepare_data(tmp_path / "source", tmp_path / "out", "--detector=none") / "labels.txt"
    assert sorted(name for _, name in parse_tsv(path.read_text())) == ["'=1+1", "'@ada", *NAMES[2:]]
    assert sorted(row.cells[1] for row in read_rows(path)) == NAMES


def test_verify_output_escapes_names(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    images = [write_random_image(Path(f"{name}.png")).name for name in NAMES]
    Path("pairs.tsv").write_text(format_table([images[:2], images[2:]]))
    with pytest.raises(SystemExit):
        main(["verify", "--pairs", "pairs.tsv"])
    records = parse_tsv(capsys.readouterr().out)
    assert [record[2:] for record in records] == [["'=1+1.png", "'@ada.png"], images[2:]]


def test_eval_lfw_writes_same_result_for_png_and_jpeg_images(faces, tmp_path):
    model_directory = Path(faceverify.__file__).parent / "compact/model"
    options = ["--model", model_directory / "deploy.prototxt", "--weights", model_directory / "weights.caffemodel"]
    options += ["--precision=float32", "--crops=1", "--pca=0", "--no-lmnn", "--no-report"]
    for identity, name in enumerate("ABCD", start=1):
        for number in (1, 2):
            stem = f"lfw/{name}/{name}_000{number}"
            for suffix in ("jpg", "png"):
                (tmp_path / suffix / stem).parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(tmp_path / f"jpg/{stem}.jpg", cv2.imread(faces / f"orl/s{identity}/{number}.pgm"))
            cv2.imwrite(tmp_path / f"png/{stem}.png", cv2.imread(tmp_path / f"jpg/{stem}.jpg"))
    results = []
    for suffix in ("jpg", "png"):
        (tmp_path / suffix / "pairs.txt").write_text("2 1\nA 1 2\nA 1 B 1\nC 1 2\nC 2 D 2\n")
        output_directory = tmp_path / f"{suffix}-result"
        main(list(map(str, ["eval_lfw", "--data", tmp_path / suffix, "--out", output_directory, *options])))
        results.append(json.loads((output_directory / "metrics.json").read_text())["LFW"]["folds"])
    assert results[0] == results[1]
