"""`enroll`, `identify` and `eval_gallery`, with the packaged model on real faces and with a small synthetic model."""

import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest

from faceverify import Gallery, Verifier
from faceverify.errors import InputError
from support.verifier_data import PIXEL_FLAGS, get_exit_status, run_fit, write_foreign_net, write_identities


@pytest.fixture(scope="module")
def portraits(faces):
    """One image of each of eight LFW identities."""
    return [min(directory.iterdir()) for directory in sorted(faces.glob("lfw-mini/lfw/*"))[:8]]


@pytest.fixture
def gallery_path(portraits, tmp_path):
    for name, portrait in zip(("Ada", "=Bob"), portraits, strict=False):
        (tmp_path / "people" / name).mkdir(parents=True)
        shutil.copy(portrait, tmp_path / "people" / name)
    assert get_exit_status("enroll", tmp_path / "people", "--gallery", tmp_path / "gallery") == 0
    return tmp_path / "gallery"


@pytest.fixture(scope="module")
def synthetic_model(tmp_path_factory):
    """A directory with synthetic `people`, and a small `model` that is calibrated on them."""
    root = tmp_path_factory.mktemp("synthetic")
    people = write_identities(root / "people", 12, 4, glare=0)
    run_fit(people, root / "model", *write_foreign_net(root), "--calibrate-only", *PIXEL_FLAGS)
    return root


def run_and_read_rows(capsys, *arguments):
    capsys.readouterr()
    status = get_exit_status(*arguments)
    return status, [line.split("\t") for line in capsys.readouterr().out.splitlines()]


def test_identify_reports_each_image_with_highest_status(gallery_path, portraits, capsys):
    images = [portraits[1], portraits[5], gallery_path.with_name("absent.jpg")]
    command = ["identify", "--gallery", gallery_path, "--subject-only"]
    for count, expected_status in [(1, 0), (2, 1), (3, 2)]:
        status, rows = run_and_read_rows(capsys, *command, *images[:count])
        assert status == expected_status
    assert [row[:2] for row in rows] == [["known", "'=Bob"], ["unknown", ""], ["error", ""]]
    known, unknown, error = (json.loads(line) for (line,) in run_and_read_rows(capsys, *command, "--json", *images)[1])
    assert (known["name"], unknown["name"], known["gallery_size"]) == ("=Bob", None, 2) and "absent" in error["error"]


def test_identify_finds_and_annotates_person_in_group_photo(gallery_path, portraits, capsys):
    tiles = [cv2.imread(path) for path in (*portraits[2:7], portraits[0])]
    photo_path, annotated_path = gallery_path.with_name("group.png"), gallery_path.with_name("annotated.png")
    cv2.imwrite(photo_path, np.vstack([np.hstack(tiles[:3]), np.hstack(tiles[3:])]))
    result = Gallery.load(gallery_path).identify(photo_path.read_bytes())
    assert result.name == "Ada" and result.face.box[0] > 500 and result.face.box[1] > 250
    command = ["identify", "--gallery", gallery_path, photo_path]
    status, rows = run_and_read_rows(capsys, *command, "--annotate", annotated_path)
    assert status == 0 and len(rows) >= 6 and [row[1] for row in rows if row[0] == "known"] == ["Ada"]
    assert (cv2.imread(annotated_path) != cv2.imread(photo_path)).any()
    assert get_exit_status(*command, "--subject-only") != 0
    assert get_exit_status(*command, "--annotate", photo_path) == 2


def test_enroll_lists_adds_replaces_and_removes(gallery_path, portraits, capsys):
    def run_enroll(*arguments):
        assert get_exit_status("enroll", *arguments, "--gallery", gallery_path) == 0
        return dict(run_and_read_rows(capsys, "enroll", "--list", "--gallery", gallery_path)[1])

    assert run_enroll(gallery_path.with_name("people")) == {"'=Bob": "1", "Ada": "1"}
    assert run_enroll("--name", "Ada", *portraits[2:4])["Ada"] == "3"
    assert run_enroll("--name", "Ada", portraits[2], "--replace")["Ada"] == "1"
    assert "'Cy' is not among" in get_exit_status("enroll", "--gallery", gallery_path, "--remove", "Ada", "Cy")
    assert run_enroll("--remove", "=Bob") == {"Ada": "1"}


def test_enroll_saves_others_when_a_person_has_no_face(gallery_path, portraits):
    people = gallery_path.with_name("more")
    for name in ("Cy", "Di"):
        (people / name).mkdir(parents=True)
        cv2.imwrite(people / name / "blank.png", np.zeros((99, 99), np.uint8))
    shutil.copy(portraits[2], people / "Cy")
    assert "1 not enrolled" in get_exit_status("enroll", people, "--gallery", gallery_path)
    gallery = Gallery.load(gallery_path)
    with pytest.raises(InputError, match="no face"):
        gallery.enroll("Di", [portraits[3], people / "Di/blank.png"])
    assert gallery.names == ["=Bob", "Ada", "Cy"]


def test_enroll_rejects_invalid_arguments(gallery_path):
    people = gallery_path.with_name("people")
    image_path = next(people.glob("Ada/*"))
    content = image_path.read_bytes()
    for arguments, message in [
        ([people / "Ada", "--gallery", gallery_path], "pass --name"),
        ([people, "--gallery", image_path], "expected a gallery file"),
        ([people, "--list", "--gallery", gallery_path], "neither a DIRECTORY"),
        (["--gallery", gallery_path], "expected a DIRECTORY"),
        (["--name", "Ada", image_path, people / "typo.jpg", "--replace", "--gallery", gallery_path], "No such file"),
    ]:
        assert message in get_exit_status("enroll", *arguments)
    assert image_path.read_bytes() == content


def test_gallery_follows_its_model_and_allows_removal_without_it(synthetic_model, tmp_path):
    model = shutil.copytree(synthetic_model / "model", tmp_path / "model")
    gallery_option = ["--gallery", tmp_path / "gallery"]
    image_path = synthetic_model / "people/p000/0.png"
    assert get_exit_status("enroll", "--name", "Ada", image_path, *gallery_option, "--verifier", model) == 0
    assert get_exit_status("identify", *gallery_option, image_path) == 0
    shutil.rmtree(model)
    assert get_exit_status("identify", *gallery_option, image_path) == 2
    assert get_exit_status("identify", *gallery_option, image_path, "--verifier", synthetic_model / "model") == 0
    assert get_exit_status("enroll", *gallery_option, "--remove", "Ada") == 0


def test_gallery_keeps_its_verifier_until_that_is_gone(synthetic_model, tmp_path):
    first, second = (shutil.copytree(synthetic_model / "model", tmp_path / name) for name in ("first", "second"))

    def enroll_with(model):
        arguments = "--name", "Ada", synthetic_model / "people/p000/0.png", "--gallery", tmp_path / "gallery"
        assert get_exit_status("enroll", *arguments, "--verifier", model) == 0
        return Gallery.load(tmp_path / "gallery").verifier.model.directory

    assert enroll_with(first) == enroll_with(second) == first
    shutil.rmtree(first)
    assert enroll_with(second) == second


def test_refit_keeps_model_of_existing_gallery(synthetic_model, tmp_path):
    people, model = synthetic_model / "people", shutil.copytree(synthetic_model / "model", tmp_path / "model")
    options = people / "p000/0.png", "--gallery", tmp_path / "gallery"
    assert get_exit_status("enroll", "--name", "Ada", *options, "--verifier", model) == 0
    run_fit(people, model, *write_foreign_net(tmp_path), "--calibrate-only", *PIXEL_FLAGS, "--rgb")
    assert get_exit_status("identify", *options) == 2
    assert get_exit_status("identify", *options, "--verifier", tmp_path / "model-earlier-1") == 0


def test_create_template_warns_about_two_people(portraits, caplog):
    Verifier.load().create_template(portraits[:2])
    assert "images of the template do not match" in caplog.text


def test_two_enroll_processes_lose_no_update(synthetic_model, tmp_path):
    command = [sys.executable, "-m", "faceverify", "enroll", "--gallery", tmp_path / "gallery"]
    command += ["--verifier", synthetic_model / "model", "--name"]
    processes = [subprocess.Popen([*command, name, synthetic_model / "people" / name]) for name in ("p000", "p001")]
    assert [process.wait() for process in processes] == [0, 0]
    assert Gallery.load(tmp_path / "gallery").names == ["p000", "p001"]


def test_eval_gallery_writes_rates_and_protects_other_results(synthetic_model, tmp_path):
    people = shutil.copytree(synthetic_model / "people", tmp_path / "people")
    (people / "p000/corrupt.jpg").write_bytes(b"corrupt")
    options = ["eval_gallery", "--verifier", synthetic_model / "model", "--out", tmp_path / "out", "--data"]
    assert "others as strangers" in get_exit_status(*options, people, "--gallery-size", 11)
    assert get_exit_status(*options, people, "--template-size", 1, 3) == 0
    record = json.loads((tmp_path / "out/identification.json").read_text())
    assert (record["identities"], record["images"], record["unusable_images"]) == (12, 49, 1)
    assert [(entry["gallery_size"], entry["template_size"]) for entry in record["galleries"]] == [(6, 1), (6, 3)]
    assert all(entry["cmc"][0]["low"] > 1 / 6 for entry in record["galleries"])
    assert (tmp_path / "out/cmc.png").is_file()
    assert "not an earlier result" in get_exit_status(*options, synthetic_model / "people")


def test_single_decision_does_not_import_numba(gallery_path, portraits):
    program = "import sys; sys.modules['numba'] = None; from faceverify.cli import main; main()"
    query = portraits[0].with_name(max(path.name for path in portraits[0].parent.iterdir()))
    expected_score = Verifier.load().verify(portraits[0], query).score
    for arguments in ("verify", portraits[0]), ("identify", "--subject-only", "--gallery", gallery_path):
        output = subprocess.check_output([sys.executable, "-c", program, *arguments, query, "--json"])
        assert json.loads(output)["score"] == pytest.approx(expected_score, abs=1e-4)
