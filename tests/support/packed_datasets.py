"""MS-Celeb and RecordIO files, built from the formats' descriptions."""

import base64
import json
import struct
from itertools import pairwise

import cv2
import numpy as np

from support.image_datasets import read_records

MAGIC = bytes.fromhex("0a23d7ce")


def create_random_image(seed, size=(40, 50)):
    return cv2.resize(np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8), size)


def encode_png(pixels):
    return cv2.imencode(".png", pixels)[1].tobytes()


def create_png(seed, size=(40, 50)):
    return encode_png(create_random_image(seed, size))


def format_tsv_row(mid, content, name=None, rectangle=(0, 0, 0, 0)):
    box = base64.b64encode(struct.pack("<4f", *rectangle)).decode()
    cells = [name, "3", "image-url", "page-url"] if name else ["3", "image-url", "page-url", "FaceId-0", box]
    return "\t".join([mid, *cells, base64.b64encode(content).decode()]) + "\r\n"


def write_tsv(path, rows):
    path.write_bytes("".join(rows).encode())
    return path


def encode_recordio_payload(labels, content=b"", second_id=0):
    if isinstance(labels, list):
        return struct.pack(f"<IfQQ{len(labels)}f", len(labels), 0, 0, second_id, *labels) + content
    return struct.pack("<IfQQ", 0, labels, 0, second_id) + content


def write_recordio(directory, payloads):
    """Write RecordIO files to `directory` from `payloads`, which maps keys to bytes.

    As in dmlc-core, a record is split at every aligned word that equals the magic number.
    """
    body = b""
    index = ""
    for key, data in payloads.items():
        index += f"{key}\t{len(body)}\n"
        split_offsets = [i for i in range(0, len(data), 4) if data[i : i + 4] == MAGIC]
        parts = [data[start + 4 : end] for start, end in pairwise([-4, *split_offsets, len(data)])]
        for flag, part in zip([1, *[2] * (len(split_offsets) - 1), 3] if split_offsets else [0], parts, strict=True):
            body += MAGIC + struct.pack("<I", flag << 29 | len(part)) + part + bytes(-len(part) % 4)
    directory.mkdir(exist_ok=True)
    (directory / "train.rec").write_bytes(body)
    (directory / "train.idx").write_text(index)
    return directory


def read_preparation_record(directory):
    return json.loads((directory / "preparation.json").read_text())


def read_exclusion_reasons(directory):
    return {entry["person"]: entry["reason"] for entry in read_preparation_record(directory)["left_out"]}


def read_class_names(directory):
    return [line.split("\t")[1] for line in (directory / "labels.txt").read_text(encoding="utf-8").splitlines()]


def read_stored_images(directory):
    """Return (identity label, pixels) by image name, over both LMDBs in `directory`."""
    class_names = read_class_names(directory)
    records = read_records(directory / "train_lmdb") + read_records(directory / "val_lmdb")
    return {name: (class_names[label], pixels) for name, label, pixels in records}
