"""`Template`: its scoring rule, and its serialised form."""

import stat
from types import SimpleNamespace

import numpy as np
import pytest

from faceverify.errors import InputError
from faceverify.verifier.templates import Template

MODEL_ID = "ab" * 32


def create_template(rows, qualities=None, model_id=MODEL_ID):
    qualities = qualities or [1] * len(rows)
    faces = [SimpleNamespace(embedding=row, quality=quality) for row, quality in zip(rows, qualities, strict=True)]
    return Template.from_faces(faces, model_id)


def test_template_embedding_is_normalised_mean_of_distinct_images():
    template = create_template([[1, 0, 0], [0, 1, 0], [1, 0, 0]], [0.25, 0.75, 0.25])
    np.testing.assert_allclose(template.embedding, [0.5**0.5, 0.5**0.5, 0], atol=1e-6)
    assert (template.image_count, template.quality, template.comparison_count) == (2, 0.5, 2)


def test_merge_images_adds_only_new_images():
    merged = create_template(np.eye(8)[:5]).merge_images(create_template(np.eye(8)[3:]))
    np.testing.assert_array_equal(merged.embeddings, np.eye(8))
    with pytest.raises(InputError, match="another model"):
        merged.merge_images(create_template(np.eye(8), model_id="cd" * 32))


def test_from_bytes_rejects_every_truncation_and_changed_byte():
    content = create_template(np.eye(3)).to_bytes()
    for index in range(len(content)):
        for corrupt in (content[:index], content[:index] + bytes([content[index] ^ 0x80]) + content[index + 1 :]):
            with pytest.raises(InputError, match=r"not a template|format version|corrupt"):
                Template.from_bytes(corrupt)


def test_template_file_round_trips_and_is_private(tmp_path):
    template = create_template(np.eye(3))
    template.save(tmp_path / "ada.template")
    assert Template.load(tmp_path / "ada.template").to_bytes() == template.to_bytes()
    assert stat.S_IMODE((tmp_path / "ada.template").stat().st_mode) == 0o600
    (tmp_path / "text").write_text("text")
    for name, message in [("text", "text: not a template"), ("absent", "absent: No such file")]:
        with pytest.raises(InputError, match=message):
            Template.load(tmp_path / name)


@pytest.mark.parametrize(
    ("rows", "qualities", "message"),
    [
        ([], [], "at least one image"),
        ([[2, 0]], [1], "unit length"),
        ([[np.nan, 0]], [1], "unit length"),
        ([[1, 0]], [2], "range"),
    ],
)
def test_template_rejects_invalid_faces(rows, qualities, message):
    with pytest.raises(InputError, match=message):
        create_template(rows, qualities)
