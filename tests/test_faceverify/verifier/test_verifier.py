"""The compact model on real faces, through `Verifier` and `faceverify verify`."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import cv2
import numpy as np
import pytest
from PIL import Image

from faceverify.errors import InputError
from faceverify.images import read_image
from faceverify.verifier import NoFaceError, Verifier
from support.verifier_data import get_exit_status, measure_accept_rates, run_fit


@pytest.fixture(scope="module")
def verifier():
    return Verifier.load()


@pytest.fixture(scope="module")
def astronaut():
    return Image.fromarray(pytest.importorskip("skimage.data").astronaut()).crop((100, 0, 356, 288))


@pytest.fixture
def image_paths(faces, tmp_path):
    """The paths of two images of one identity, one image of another identity, and one image without a face."""
    for name, source in ("a 1.pgm", "s4/1.pgm"), ("a 2.pgm", "s4/3.pgm"), ("b.pgm", "s10/1.pgm"):
        shutil.copyfile(faces / "orl" / source, tmp_path / name)
    cv2.imwrite(str(tmp_path / "blank.png"), np.full((200, 300, 3), 90, np.uint8))
    return [tmp_path / name for name in ("a 1.pgm", "a 2.pgm", "b.pgm", "blank.png")]


def test_compact_model_confirms_standard_rates(verifier):
    assert verifier.operating_point().far == 0.01
    assert verifier.model.readout.blob_weights == {"fc7": 1} and verifier.model.readout.projection is None
    loose, default, strict = (verifier.operating_point(far) for far in (0.1, 0.01, 0.001))
    assert loose.confirmed and default.confirmed and strict.confirmed
    assert loose.threshold < default.threshold < strict.threshold


def test_embedding_is_stable_across_image_formats(verifier, astronaut, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    astronaut.save(tmp_path / "a.png")
    astronaut.rotate(90, expand=True).save(tmp_path / "sideways.jpg", exif=exif)
    astronaut.convert("CMYK").save(tmp_path / "cmyk.jpg")
    astronaut.convert("RGBA").save(tmp_path / "alpha.png")
    astronaut.save(tmp_path / "lossy.webp")
    astronaut.resize((2667, 3000), Image.Resampling.BICUBIC).save(tmp_path / "large.jpg")
    cv2.imwrite(str(tmp_path / "deep.png"), read_image(tmp_path / "a.png").astype(np.uint16) * 257)
    embeddings = verifier.embed(sorted(tmp_path.iterdir()))
    assert embeddings.shape == (7, 256) and np.linalg.norm(embeddings, axis=1) == pytest.approx(1, abs=1e-5)
    assert (embeddings @ embeddings[0]).min() >= 0.93


def test_low_score_detection_is_stable_under_recompression(verifier, faces, tmp_path):
    """Check box refinement, without which recompression shifts these boxes by a tenth of their side length."""
    for name in "Ciro_Gomes/Ciro_Gomes_0003.jpg", "Jeffrey_Archer/Jeffrey_Archer_0001.jpg":
        original = faces / "lfw-mini/lfw" / name
        with Image.open(original) as image:
            image.save(tmp_path / "again.webp")
        assert verifier.verify(original, tmp_path / "again.webp").score >= 0.93


def test_embed_returns_same_result_for_paths_arrays_and_pillow_images(verifier, astronaut, tmp_path):
    path = tmp_path / "a.png"
    astronaut.save(path)
    rgb, bgra = np.asarray(astronaut), cv2.cvtColor(read_image(path), cv2.COLOR_BGR2BGRA)
    embeddings = [
        *verifier.embed([str(path), rgb[..., ::-1], bgra, astronaut]),
        *verifier.embed(rgb[None], channels="rgb"),
    ]
    assert np.array(embeddings) == pytest.approx(np.tile(embeddings[0], (5, 1)), abs=1e-5)
    assert verifier.embed([]).shape == (0, 256)
    for image, message in (rgb / 255, "no known range"), (rgb.transpose(2, 0, 1), "shape"), (None, "NoneType"):
        with pytest.raises(InputError, match=message):
            verifier.verify(image, path)
    for image in path, rgb:
        with pytest.raises(InputError, match="a list of images"):
            verifier.embed(image)


def test_on_no_face_raises_or_uses_center_crop(verifier, astronaut):
    faceless_image = np.random.default_rng(0).integers(256, size=(90, 150, 3), dtype=np.uint8)
    with pytest.raises(NoFaceError, match="image 2"):
        verifier.verify(astronaut, faceless_image)
    full_embedding, center_embedding = verifier.embed([faceless_image, faceless_image[:, 30:120]], on_no_face="center")
    assert full_embedding == pytest.approx(center_embedding, abs=1e-5)
    assert "No face was found in image 2" in str(verifier.verify(astronaut, faceless_image, on_no_face="center"))
    with pytest.raises(InputError, match="on_no_face"):
        verifier.embed([astronaut], on_no_face="skip")


@pytest.mark.parametrize("degrade", [lambda image: image // 8, lambda image: cv2.GaussianBlur(image, (0, 0), 4)])
def test_verifier_does_not_accept_dark_or_blurred_impostor_pairs(verifier, faces, degrade):
    sharp_images = [read_image(min(identity.iterdir())) for identity in sorted(faces.glob("lfw-mini/lfw/*"))[:8]]
    degraded_images = list(map(degrade, sharp_images))
    results = verifier.try_pairs(combinations(degraded_images, 2))
    assert not any(result.same for result in results if not isinstance(result, InputError))
    assert all(verifier.verify_pairs(zip(sharp_images, sharp_images, strict=True)))
    assert verifier.verify(sharp_images[0], degraded_images[1]).same is False


@pytest.mark.parametrize("degrade", [lambda image: image // 60, lambda image: cv2.GaussianBlur(image, (0, 0), 25)])
def test_verifier_refuses_impostor_pair_that_matches_by_degradation(verifier, image_paths, degrade):
    pair = [degrade(read_image(path)) for path in image_paths[::2]]
    assert np.dot(*verifier.embed(pair, on_no_face="center")) > verifier.operating_point().threshold
    with pytest.raises(InputError, match="both too dark, blurred or small"):
        verifier.verify(*pair, on_no_face="center")


def test_answer_reports_selected_face_of_image_with_multiple_faces(verifier, astronaut):
    scene = Image.new("RGB", (560, 288), "grey")
    scene.paste(astronaut.resize((160, 180)), (0, 40))
    scene.paste(astronaut, (220, 0))
    answer = verifier.verify(scene, astronaut)
    x, _, width, _ = answer.faces[0].box
    assert answer.same and answer.faces[0].faces_found == 2 and x < 220 + 125 < x + width
    assert f"image 1 shows 2 faces; used the largest central one, {width} pixels wide at x={x}" in str(answer)


def test_verify_pairs_matches_embed_and_is_thread_safe(verifier, image_paths):
    a, genuine_path, impostor_path, _ = image_paths
    genuine, impostor = verifier.verify_pairs([(a, genuine_path), (a, impostor_path)])
    assert genuine and genuine.same is True and not impostor and impostor.same is False
    assert genuine.score == pytest.approx(np.dot(*verifier.embed([a, genuine_path])), abs=1e-5)
    with pytest.raises(InputError, match="a list of pairs"):
        verifier.verify_pairs([str(a), str(genuine_path)])
    with ThreadPoolExecutor(4) as pool:
        scores = list(pool.map(lambda image: verifier.verify(a, image).score, [genuine_path, impostor_path] * 4))
    assert scores == pytest.approx([genuine.score, impostor.score] * 4, abs=1e-5)


def test_verify_command_reports_results_and_errors_by_exit_status(verifier, image_paths, capsys, monkeypatch):
    a, genuine_path, impostor_path, faceless_image = image_paths
    assert get_exit_status("verify", a, genuine_path) == 0
    assert capsys.readouterr().out.startswith("Same person")
    assert get_exit_status("verify", a, impostor_path, "--json", "--far", "0.1%") == 1
    answer = json.loads(capsys.readouterr().out)
    expected_threshold = verifier.operating_point(0.001).threshold
    assert (answer["same"], answer["far"], answer["threshold"]) == (False, 0.001, expected_threshold)
    assert get_exit_status("verify", a, faceless_image, "--json") == 2
    assert json.loads(capsys.readouterr().out)["error"].startswith("no face was found")
    a.with_name("phone.jpg").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    a.with_name("scan.pdf").write_bytes(b"%PDF-1.4\n")
    for arguments, message in [
        ([a, a.with_name("phone.jpg")], "is a HEIC file"),
        ([a, a.with_name("scan.pdf")], "is a PDF file"),
        ([a, a, "--far", "0.5"], "would accept 50% of impostor pairs; did you mean 0.5%?"),
        ([a, a, "--far", "1"], "did you mean 1%?"),
        ([a, faceless_image], f"no face was found in {faceless_image}"),
        ([a, a.with_name("absent.jpg")], "absent.jpg: No such file"),
        ([a], "expected either two images or --pairs, got 1"),
        ([a, a, "--far", "few"], "a fraction or a percentage"),
        ([a, a, "--far", "0"], "must be a fraction from"),
        ([a, a, "--verifier", a.parent], "is not a verifier"),
    ]:
        assert get_exit_status("verify", *arguments) == 2
        captured = capsys.readouterr()
        assert message in captured.err and "Traceback" not in captured.err and not captured.out
    monkeypatch.setattr(Verifier, "load", lambda _: 1 / 0)
    assert get_exit_status("verify", a, genuine_path) == 2


def test_verify_command_reads_pair_list(image_paths, tmp_path, capsys):
    file = tmp_path / "pairs.csv"
    file.write_bytes(b"\xef\xbb\xbffirst;second;same\r\na 1.pgm;a 2.pgm;1\r\n\r\na 1.pgm;b.pgm;0\r\n")
    assert get_exit_status("verify", "--pairs", file) == 1
    assert [line.split("\t")[0] for line in capsys.readouterr().out.splitlines()] == ["same", "different"]
    file.write_text('blank.png b.pgm\n"a 1.pgm" "a 2.pgm"\nb.pgm absent.jpg\n')
    assert get_exit_status("verify", "--pairs", file, "--json") == 2
    faceless_result, same, absent = map(json.loads, capsys.readouterr().out.splitlines())
    assert "no face" in faceless_result["error"] and same["same"] and "absent.jpg" in absent["error"]
    file.write_text("b.pgm b.pgm\nb.pgm\n")
    assert get_exit_status("verify", "--pairs", file) == 2
    assert "pairs.csv:2: expected two images" in capsys.readouterr().err


def test_fit_warns_of_dark_faces(faces, tmp_path, capsys):
    for identity in "s4", "s10":
        (tmp_path / "images" / identity).mkdir(parents=True)
        cv2.imwrite(str(tmp_path / "images" / identity / "1.png"), read_image(faces / "orl" / identity / "1.pgm") // 80)
    run_fit(tmp_path / "images", tmp_path / "out", "--detector", "none")
    assert "100% of the faces are so dark" in capsys.readouterr().out


def split_orl(faces, tmp_path, identity_count):
    """Return a directory under `tmp_path` with `identity_count` ORL identities, and the images of ten others.

    The former are the first identities of ORL in `faces`, and the latter are the last ten.
    """
    (tmp_path / "images").mkdir()
    for number in range(1, identity_count + 1):
        (tmp_path / f"images/s{number}").symlink_to(faces / f"orl/s{number}")
    return tmp_path / "images", [image for n in range(31, 41) for image in sorted(faces.glob(f"orl/s{n}/*.pgm"))]


def test_fit_on_thirty_orl_identities_generalizes_to_ten_unseen_identities(faces, tmp_path):
    image_directory, unseen_images = split_orl(faces, tmp_path, 30)
    false_accept_rate, true_accept_rate = measure_accept_rates(
        Verifier.load(run_fit(image_directory, tmp_path / "out")), unseen_images
    )
    assert false_accept_rate <= 0.05 and true_accept_rate >= 0.8


def test_fit_on_three_orl_identities_sets_conservative_threshold(faces, tmp_path):
    image_directory, unseen_images = split_orl(faces, tmp_path, 3)
    fitted = Verifier.load(run_fit(image_directory, tmp_path / "out"))
    assert measure_accept_rates(fitted, unseen_images)[0] <= 0.01
    assert "could not confirm" in str(fitted.verify(unseen_images[0], unseen_images[1]))
