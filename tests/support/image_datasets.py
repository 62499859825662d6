"""Random image directories, and helpers that run `prepare_data` and read its output."""

import subprocess

import cv2
import numpy as np

from caffe.formats.arrays import datum_to_array
from caffe.formats.database import open_database
from caffe.proto import caffe_pb2 as pb
from faceverify.cli import main

SMALL_NET = ["--input-size", "32", "--width", "0.06", "--fc", "16"]


def write_random_image(path, seed=0, size=(40, 50)):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
    path.write_bytes(cv2.imencode(".png", cv2.resize(pixels, size))[1].tobytes())
    return path


def write_image_directory(directory, image_counts):
    for identity, count in enumerate(image_counts):
        for index in range(count):
            write_random_image(directory / f"p{identity:02d}" / f"{index}.png", seed=[identity, index])
    return directory


def write_named_identities(directory, labels):
    for seed, label in enumerate(labels):
        for index in range(2):
            write_random_image(directory / label / f"{index}.png", [seed, index])
    return directory


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def run_prepare_data(source, output_directory, *options):
    main(["prepare_data", str(source), "--out", str(output_directory), *SMALL_NET, *map(str, options)])
    return output_directory


def read_records(database):
    """Return (image name, label, HWC pixels) for each record of `database`, in Caffe's reading order."""
    records = open_database(database).iterate_records()
    datums = [(key.decode().partition("_")[2], pb.Datum.FromString(value)) for key, value in records]
    return [(name, datum.label, datum_to_array(datum).transpose(1, 2, 0)) for name, datum in datums]


def run_pycaffe(bvlc_prefix, script, *arguments, cwd=None):
    prelude = "import sys, caffe, numpy as np\n"
    command = [bvlc_prefix / "bin/python", "-E", "-c", prelude + script, *arguments]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout
