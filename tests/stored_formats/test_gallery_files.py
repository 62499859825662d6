"""Gallery and template files of format version 1, built from the layout in the reference, against today's code."""

import json
import struct
import zlib

import numpy as np

from faceverify.gallery.store import TemplateStore
from faceverify.verifier.templates import Template

MODEL_ID = "ab" * 32
HEADER = {"format_version": 1, "model_id": MODEL_ID, "verifier": "/models/mine", "revision": "0"}
ARRAYS = {
    "names": np.frombuffer(b'["Zo\\u00eb", "Bob"]', np.uint8),
    "image_counts": np.array([2, 1], np.int64),
    "embeddings": np.array([[0.6, 0.8], [0, 1], [1, 0]], np.float32),
    "qualities": np.array([0.5, 1, 0.25], np.float32),
}
TEMPLATE_CONTENT = b"FVTEMPL\0" + struct.pack("<I64sII6f", 1, MODEL_ID.encode(), 2, 2, 0.6, 0.8, 0, 1, 0.5, 1)
TEMPLATE_BYTES = TEMPLATE_CONTENT + struct.pack("<I", zlib.crc32(TEMPLATE_CONTENT))


def test_template_of_version_1_is_read_and_written_unchanged():
    template = Template.from_bytes(TEMPLATE_BYTES)
    np.testing.assert_array_equal(template.embeddings, ARRAYS["embeddings"][:2])
    assert (template.model_id, template.qualities.tolist()) == (MODEL_ID, [0.5, 1])
    assert template.to_bytes() == TEMPLATE_BYTES


def test_gallery_of_version_1_is_read_and_written_unchanged(tmp_path):
    path = tmp_path / "gallery.npz"
    np.savez(path, header=np.frombuffer(json.dumps(HEADER).encode(), np.uint8), **ARRAYS)
    store = TemplateStore.load(path)
    assert store.index.names == ["Zoë", "Bob"] and store.index["Zoë"].to_bytes() == TEMPLATE_BYTES
    store.save(path)
    with np.load(path) as file:
        arrays = dict(file)
    assert json.loads(arrays.pop("header").tobytes()) | {"revision": "0"} == HEADER
    np.testing.assert_equal(arrays, ARRAYS)
