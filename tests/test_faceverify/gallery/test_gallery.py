"""`Gallery`'s decisions and its file, on synthetic embeddings."""

import json
import os
import stat
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from faceverify import Gallery
from faceverify.errors import InputError
from faceverify.gallery import store
from support.gallery_data import UniformVerifier, create_embeddings, create_template

VERIFIER = UniformVerifier()
EMBEDDINGS = create_embeddings(np.random.default_rng(0), 300)


def create_gallery(*names):
    gallery = Gallery(VERIFIER)
    for name, embedding in zip(names, EMBEDDINGS, strict=False):
        gallery.enroll(name, create_template(embedding))
    return gallery


def read_image_counts(path):
    gallery = Gallery.load(path, VERIFIER)
    return {name: gallery[name].image_count for name in gallery}


@pytest.fixture
def path(tmp_path):
    create_gallery("Ada", "Bob").save(tmp_path / "gallery")
    return tmp_path / "gallery"


@pytest.mark.parametrize(("gallery_size", "face_count"), [(1, 1), (300, 1), (30, 6)])
def test_identify_names_strangers_at_stated_rate(gallery_size, face_count):
    gallery = create_gallery(*map(str, range(gallery_size)))
    rng = np.random.default_rng(1)
    named_count = sum(bool(gallery.identify(create_embeddings(rng, face_count), far=0.1)) for _ in range(1000))
    assert 65 <= named_count <= 130


def test_threshold_follows_gallery_size_and_template_size():
    gallery = create_gallery(*"abcdefghij")
    probe = create_template(EMBEDDINGS[0])
    assert gallery.identify(probe).threshold == pytest.approx(VERIFIER.get_threshold(0.01 / 10))
    assert gallery.identify(probe).confirmed
    gallery.enroll("a", create_template(EMBEDDINGS[100]))
    assert gallery.identify(probe).threshold == pytest.approx(VERIFIER.get_threshold(0.01 / 10 / 2))
    assert "extrapolated" in str(gallery.identify(probe))
    gallery.remove("j")
    assert gallery.identify(probe).threshold == pytest.approx(VERIFIER.get_threshold(0.01 / 9 / 2))


def test_identify_prefers_named_face_to_prominent_stranger():
    gallery = create_gallery("Ada", "Bob")
    photo = EMBEDDINGS[[200, 1, 201]]
    assert [result.name for result in gallery.identify_faces(photo)] == [None, "Bob", None]
    assert (gallery.identify(photo).name, gallery.identify(photo).score) == ("Bob", pytest.approx(1))


def test_identify_returns_unknown_for_empty_gallery_and_refused_pair():
    gallery = Gallery(VERIFIER)
    probe = create_template(EMBEDDINGS[0], quality=0)
    results = [gallery.identify(probe)]
    gallery.enroll("Ada", probe)
    results.append(gallery.identify(probe))
    assert not any(results) and "empty" in str(results[0]) and "quality" in str(results[1])
    assert [json.loads(json.dumps(result.to_dict(), allow_nan=False))["threshold"] for result in results] == [None] * 2


def test_enroll_warns_about_low_quality(caplog):
    create_gallery().enroll("Ada", create_template(EMBEDDINGS[0], quality=0.4))
    assert "quality 0.40" in caplog.text


def test_enroll_adds_new_images_and_warns_about_outlier(caplog):
    gallery = create_gallery("Zoë")
    gallery.enroll(unicodedata.normalize("NFD", "Zoë "), create_template(EMBEDDINGS[0]))
    assert gallery.names == ["Zoë"] and gallery["Zoë"].image_count == 1 and not caplog.text
    gallery.enroll("Zoë", create_template(-EMBEDDINGS[0]))
    assert gallery["Zoë"].image_count == 2 and "do not match" in caplog.text
    gallery.enroll("Zoë", create_template(EMBEDDINGS[5]), replace=True)
    np.testing.assert_array_equal(gallery["Zoë"].embeddings, EMBEDDINGS[[5]])


def test_gallery_rejects_invalid_arguments_without_changing():
    gallery = create_gallery("Ada")
    template, foreign_template = create_template(EMBEDDINGS[1]), create_template(EMBEDDINGS[0], model_id="cd" * 32)
    for call, message in [
        (lambda: Gallery("staff.gallery"), "call Gallery.load"),
        (lambda: gallery.enroll(" ", template), "not blank"),
        (lambda: gallery.enroll(7, template), "must be a string"),
        (lambda: gallery.enroll("Ada", foreign_template, replace=True), "another model"),
        (lambda: gallery.enroll_many({"Bob": "bob.jpg"}), "list or a tuple"),
        (lambda: gallery.identify(foreign_template), "another model"),
        (lambda: gallery.identify(template, far=1), "far must be"),
        (lambda: gallery.remove("Bob"), "'Bob' is not among the 1 enrolled"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert gallery.names == ["Ada"]


def test_file_round_trips_any_name_and_is_private(tmp_path):
    names = ["成龙", "=1+1", "a\tb\nc", "nul\0", os.fsdecode(b"\xff"), "../x"]
    gallery = create_gallery(*names)
    gallery.enroll("成龙", create_template(EMBEDDINGS[50:52], quality=0.5))
    gallery.save(tmp_path / "new/gallery")
    loaded = Gallery.load(tmp_path / "new/gallery", VERIFIER)
    assert {name: loaded[name].to_bytes() for name in loaded} == {name: gallery[name].to_bytes() for name in names}
    assert stat.S_IMODE((tmp_path / "new/gallery").stat().st_mode) == 0o600


def test_removal_leaves_no_data_in_directory(path):
    gallery = Gallery.load(path, VERIFIER)
    gallery.enroll("Bob", create_template(EMBEDDINGS[2]))
    gallery.save(path)
    traces = [b"Bob", EMBEDDINGS[1, :4].tobytes(), EMBEDDINGS[2, :4].tobytes()]
    assert all(trace in path.read_bytes() for trace in traces)
    gallery.remove("Bob")
    gallery.save(path)
    content = b"".join(entry.read_bytes() for entry in path.parent.rglob("*"))
    assert not any(trace in content for trace in traces)
    gallery.remove("Ada")
    gallery.save(path)
    assert read_image_counts(path) == {}


def test_save_merges_changes_of_two_writers(path):
    first, second = (Gallery.load(path, VERIFIER) for _ in range(2))
    first.remove("Bob")
    first.enroll("Ada", create_template(EMBEDDINGS[10]))
    first.enroll("Cy", create_template(EMBEDDINGS[11]))
    second.enroll("Ada", create_template(EMBEDDINGS[12]))
    second.enroll("Di", create_template(EMBEDDINGS[13]))
    for gallery in (first, second, first):
        gallery.save(path)
    assert read_image_counts(path) == {"Ada": 3, "Cy": 1, "Di": 1}
    assert first.names == second.names == ["Ada", "Cy", "Di"]


def test_save_does_not_restore_images_that_another_writer_removed(path):
    first, second = (Gallery.load(path, VERIFIER) for _ in range(2))
    first.remove("Bob")
    second.enroll("Bob", create_template(EMBEDDINGS[10]))
    first.save(path)
    second.save(path)
    np.testing.assert_array_equal(Gallery.load(path, VERIFIER)["Bob"].embeddings, EMBEDDINGS[[10]])


def test_save_keeps_reenrolled_image_that_another_writer_removed(path):
    first, second = (Gallery.load(path, VERIFIER) for _ in range(2))
    first.remove("Bob")
    first.save(path)
    second.enroll("Bob", create_template(EMBEDDINGS[1]))
    second.save(path)
    assert read_image_counts(path) == {"Ada": 1, "Bob": 1}


@pytest.mark.parametrize("replace", [False, True])
def test_undone_enrolment_keeps_record_of_another_writer(path, replace):
    gallery = Gallery(VERIFIER)
    gallery.enroll("Ada", create_template(EMBEDDINGS[5]), replace=replace)
    gallery.remove("Ada")
    gallery.save(path)
    assert read_image_counts(path) == {"Ada": 1, "Bob": 1}


def test_removal_after_reenrolment_deletes_saved_record(path):
    gallery = Gallery.load(path, VERIFIER)
    Gallery(VERIFIER).save(path)  # another writer, so that the changes are merged
    gallery.remove("Ada")
    gallery.enroll("Ada", create_template(EMBEDDINGS[5]))
    gallery.remove("Ada")
    gallery.save(path)
    assert read_image_counts(path) == {"Bob": 1}


def test_save_warns_if_merge_joins_two_people(path, caplog):
    gallery = Gallery(VERIFIER)
    gallery.enroll("Ada", create_template(-EMBEDDINGS[0]))
    gallery.save(path)
    assert "images of 'Ada' do not match" in caplog.text


def test_template_replaces_only_template_file(path):
    content, template_path = path.read_bytes(), path.with_name("template")
    with pytest.raises(InputError, match="is not a template"):
        create_template(EMBEDDINGS[0]).save(path)
    assert path.read_bytes() == content
    for embedding in EMBEDDINGS[:2]:
        create_template(embedding).save(template_path)
    assert template_path.read_bytes() == create_template(EMBEDDINGS[1]).to_bytes()


def test_concurrent_writers_of_new_file_lose_no_update(tmp_path):
    def enroll_names(writer):
        gallery = Gallery(VERIFIER)
        for row in range(5 * writer, 5 * writer + 5):
            gallery.enroll(f"p{row:02d}", create_template(EMBEDDINGS[row]))
            gallery.save(tmp_path / "gallery")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(enroll_names, range(4)))
    assert list(read_image_counts(tmp_path / "gallery")) == [f"p{row:02d}" for row in range(20)]


def test_save_replaces_only_its_own_copy(path):
    gallery = Gallery.load(path, VERIFIER)
    copy_path = path.with_name("copy")
    gallery.save(copy_path)
    gallery.remove("Bob")
    gallery.save(copy_path)
    assert read_image_counts(copy_path) == {"Ada": 1}
    other = Gallery.load(path, VERIFIER)
    with pytest.raises(InputError, match="overwrite=True"):
        other.save(copy_path)
    other.save(copy_path, overwrite=True)
    assert read_image_counts(copy_path) == {"Ada": 1, "Bob": 1}


def test_failed_save_keeps_file_and_unsaved_changes(path, monkeypatch):
    first, second = (Gallery.load(path, VERIFIER) for _ in range(2))
    first.enroll("Cy", create_template(EMBEDDINGS[10]))
    content = path.read_bytes()

    def fail_fsync(descriptor):
        raise OSError("disk full")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_fsync)
        with pytest.raises(OSError, match="disk full"):
            first.save(path)
    assert path.read_bytes() == content
    second.remove("Ada")
    second.save(path)
    first.save(path)
    assert read_image_counts(path) == {"Bob": 1, "Cy": 1}


def test_save_reports_lock_timeout(path, monkeypatch):
    monkeypatch.setattr(store, "LOCK_TIMEOUT_SECONDS", 0)
    with store.FileLock(path.with_name(".gallery.lock")), pytest.raises(InputError, match="has locked"):
        create_gallery("Cy").save(path)


def test_gallery_refuses_file_of_other_model_or_type(path):
    other_verifier = UniformVerifier("cd" * 32)
    image_path = path.with_name("a.jpg")
    image_path.write_bytes(b"image")
    for call, message in [
        (lambda: Gallery.load(path, other_verifier), "another model"),
        (lambda: Gallery(other_verifier).save(path), "another model"),
        (lambda: Gallery.load(path), "cannot be loaded.*no such directory"),
        (lambda: Gallery.load(path.with_name("absent")), "No such file"),
        (lambda: Gallery.load(path.parent), "Is a directory"),
        (lambda: create_gallery("Cy").save(path.parent), "is a directory"),
        (lambda: create_gallery("Cy").save(image_path, overwrite=True), "expected a gallery file"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert image_path.read_bytes() == b"image" and len(read_image_counts(path)) == 2


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("header", np.frombuffer(b'{"format_version": 2}', np.uint8), "upgrade faceverify"),
        ("header", np.zeros(3), "header lacks"),
        ("names", np.frombuffer(b'["Ada", "Ada"]', np.uint8), "distinct strings"),
        ("names", np.array([{}], object), "plain numbers or strings"),
        ("image_counts", np.array([0, 2]), "positive integers"),
        ("embeddings", np.full((2, 4), np.nan, np.float32), "unit length"),
        ("qualities", np.ones(3, np.float32), "expected 2 float32"),
    ],
)
def test_load_rejects_invalid_array(path, name, array, message):
    with np.load(path) as file:
        np.savez(path.with_name("invalid.npz"), **(dict(file) | {name: array}))
    with pytest.raises(InputError, match=message):
        Gallery.load(path.with_name("invalid.npz"), VERIFIER)
