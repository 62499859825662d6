"""Which faces a verifier compares: the subject, a caller's box or any face, from every kind of input."""

import io
import json
from itertools import combinations

import cv2
import numpy as np
import pytest

from faceverify import FaceRegion, Gallery, Verifier
from faceverify.detection import MainFace
from faceverify.errors import InputError
from faceverify.images import read_image
from faceverify.preprocessing.face_cropper import Detection
from faceverify.verifier import AmbiguousFaceError, NoFaceError, Sighting, Template, draw_faces
from faceverify.verifier.face_selection import find_ambiguity
from support.verifier_data import get_exit_status

TILE_WIDTH, TILE_HEIGHT = 184, 224
IDENTITIES = (1, 4, 5, 10, 13, 21, 26)  # of ORL; the last is not in the group


@pytest.fixture(scope="module")
def verifier():
    return Verifier.load()


@pytest.fixture(scope="module")
def portraits(faces):
    return [faces / f"orl/s{number}/1.pgm" for number in IDENTITIES]


@pytest.fixture(scope="module")
def group(portraits):
    """Another image of each of the first six `portraits`, in a grid of 3 by 2 tiles."""
    images = [np.pad(read_image(path.with_name("3.pgm")), [(56, 56), (46, 46), (0, 0)], "edge") for path in portraits]
    return np.vstack([np.hstack(images[:3]), np.hstack(images[3:6])])


def get_tile_index(box):
    x, y, width, height = box
    return (y + height // 2) // TILE_HEIGHT * 3 + (x + width // 2) // TILE_WIDTH


def compose_scene(*placements):
    """Return a grey image of 640 by 480 pixels with each (path, left, top, scale) of `placements` pasted in."""
    scene = np.full((480, 640, 3), 70, np.uint8)
    for path, left, top, scale in placements:
        image = cv2.resize(read_image(path), None, fx=scale, fy=scale)
        scene[top : top + len(image), left : left + image.shape[1]] = image
    return scene


@pytest.mark.parametrize(
    ("centers_and_sides", "expected"),
    [
        ([(500, 500, 400)], None),
        ([(500, 230, 400)], None),  # head and shoulders
        ([(500, 450, 80)], "small"),
        ([(200, 250, 150)], "off_center"),
        ([(500, 500, 400), (880, 400, 300)], "other_face"),  # a bystander at the edge
        ([(540, 440, 200), (150, 620, 230)], "competing_face"),  # a larger subject beside a central portrait
        ([(330, 500, 400), (500, 500, 60)], None),  # a distant face or a false box
        ([(330, 500, 200), (670, 500, 190)], "competing_face"),
        ([(200, 250, 250), (500, 550, 60)], "competing_face"),  # a portrait behind a small subject
        ([(500, 280, 250), (500, 730, 100)], "competing_face"),  # a portrait above one
    ],
)
def test_find_ambiguity_classifies_layout(centers_and_sides, expected):
    boxes = [MainFace(x - side // 2, y - side // 2, side, 1, 1) for x, y, side in centers_and_sides]
    weak_detection = Detection(MainFace(300, 300, 400, 0.1, 1), None, is_confident=False)
    detections = [Detection(box, None, is_confident=True) for box in boxes]
    assert find_ambiguity([*detections, weak_detection], (1000, 1000, 3)) == expected


@pytest.mark.parametrize("subject_scale", [0.1, 0.8], ids=["undetected subject", "small subject"])
def test_verify_refuses_match_of_wall_portrait(verifier, portraits, subject_scale):
    scenes = [compose_scene((portraits[0], 40, 30, 1.8), (path, 290, 250, subject_scale)) for path in portraits[1:4]]
    results = verifier.try_pairs(combinations(scenes, 2))
    assert all(isinstance(result, AmbiguousFaceError) or not result.same for result in results)
    assert isinstance(verifier.try_pairs([(scenes[0], scenes[0])])[0], AmbiguousFaceError)
    with pytest.raises(AmbiguousFaceError, match="bystander or a portrait"):
        verifier.create_template(scenes[0])


def test_verify_refuses_match_of_central_portrait_above_two_subjects(verifier, portraits):
    scenes = [compose_scene((portraits[0], 225, 70, 2), (path, 290, 350, 1)) for path in portraits[1:3]]
    with pytest.raises(AmbiguousFaceError, match="is not the only one"):
        verifier.verify(*scenes)
    assert "shows 2 faces" in str(verifier.verify(scenes[0], portraits[0]))


def test_gallery_accepts_face_of_group(verifier, group, portraits):
    face = min(verifier.find_faces(group), key=lambda face: get_tile_index(face.sighting.box))
    gallery = Gallery(verifier)
    gallery.enroll("Ada", face)
    assert gallery.identify(portraits[0]).name == gallery.identify(face).name == "Ada"


def test_verify_reports_one_off_center_subject(verifier, portraits):
    answer = verifier.verify(compose_scene((portraits[0], 40, 30, 1.8)), portraits[0])
    assert answer.same and answer.faces[0].ambiguity == "off_center" and "The subject is ambiguous" in str(answer)


def test_find_faces_returns_every_face_of_group(verifier, group, portraits):
    faces = sorted(verifier.find_faces(group), key=lambda face: get_tile_index(face.sighting.box))
    assert [get_tile_index(face.sighting.box) for face in faces] == list(range(6))
    scores = np.array([face.embedding for face in faces]) @ verifier.embed(portraits).T
    assert scores.argmax(axis=1).tolist() == list(range(6))
    assert verifier.verify(faces[2], portraits[2]).score == pytest.approx(scores[2, 2], abs=1e-5)
    assert verifier.find_faces(np.zeros((60, 60, 3), np.uint8)) == []


def test_any_face_divides_far_among_faces(verifier, group, portraits):
    *answers, impostor = verifier.verify_pairs([(path, group) for path in portraits], any_face=True)
    assert all(answers) and not impostor
    assert [get_tile_index(answer.faces[1].box) for answer in answers] == list(range(6))
    answer = answers[0]
    assert answer.comparison_count == 6 and "allows for 6 comparisons" in str(answer)
    assert "shows 6 faces; used the one" in str(answer)
    assert answer.threshold == pytest.approx(verifier.get_threshold(0.01 / 6, *(face.quality for face in answer.faces)))


def test_face_region_selects_face_in_box(verifier, group, portraits):
    region = FaceRegion(group, (2 * TILE_WIDTH + 46, TILE_HEIGHT + 56, 92, 112))
    answer = verifier.verify(region, portraits[5])
    assert answer.same and get_tile_index(answer.faces[0].box) == 5 and not answer.faces[0].note
    with pytest.raises(NoFaceError, match="in the box"):
        verifier.embed([FaceRegion(group, (0, 0, 40, 40))])
    with pytest.raises(InputError, match="covers under 5x5 pixels"):
        verifier.embed([FaceRegion(group, (5000, 0, 40, 40))])
    for box in (1, 2, 3), (0.1, 0.1, 0.5, 0.5), (0, 0, np.nan, 9), "1234", None:
        with pytest.raises(InputError, match="box must be"):
            FaceRegion(group, box)


def test_embed_images_accepts_bytes_and_file_objects_and_isolates_errors(verifier, portraits):
    content = portraits[0].read_bytes()
    consumed_file, closed_file = io.BytesIO(content), io.BytesIO(content)
    consumed_file.read()
    closed_file.close()
    messages = ["call seek(0)", "closed file", "text mode", "image 4 is corrupt", "null", "not int"]
    invalid_images = [consumed_file, closed_file, io.StringIO("a"), content[:50], "a\0.jpg", 3]
    with portraits[0].open("rb") as file:
        results = list(verifier.embed_images([*invalid_images, content, bytearray(content), file]))
    assert all(message in str(result) for message, result in zip(messages, results, strict=False))
    expected = verifier.embed(portraits[:1] * 3)
    assert np.array([face.embedding for face in results[6:]]) == pytest.approx(expected, abs=1e-5)
    for image in content, io.BytesIO(content):
        with pytest.raises(InputError, match="a list of images"):
            verifier.embed(image)


def test_verify_applies_quality_and_model_checks_to_template(verifier, portraits):
    probe = portraits[0].with_name("3.pgm")
    answer, expected = verifier.verify_pairs([(verifier.create_template(portraits[0]), probe), (portraits[0], probe)])
    assert (answer.score, answer.threshold) == pytest.approx((expected.score, expected.threshold), abs=1e-4)
    template = verifier.create_template([portraits[0], portraits[0].with_name("2.pgm")])
    assert verifier.verify(template, probe).threshold > verifier.operating_point().threshold
    poor_template = Template(template.embeddings, np.zeros(2, np.float32), template.model_id)
    foreign_template = Template(template.embeddings, template.qualities, "0" * 64)
    poor, foreign = verifier.try_pairs([(poor_template, poor_template), (foreign_template, probe)])
    assert "too degraded" in str(poor) and "another model" in str(foreign)


def test_create_template_accepts_embedded_faces_among_images(verifier, portraits):
    paths = [portraits[0].with_name(f"{number}.pgm") for number in (1, 2, 3)]
    first, _, third = verifier.embed_images(paths)
    template = verifier.create_template([first, paths[1], third])
    np.testing.assert_allclose(template.embeddings, verifier.embed(paths), atol=1e-4)


def test_draw_faces_marks_copy(verifier, group):
    sightings = [face.sighting for face in verifier.find_faces(group)]
    original = group.copy()
    annotated = draw_faces(group, sightings)
    assert np.array_equal(group, original)
    assert all(
        annotated[y + height, x + width].tolist() == [0, 220, 0] for x, y, width, height in (s.box for s in sightings)
    )


def draw_label(label):
    return draw_faces(np.zeros((60, 200, 3), np.uint8), [Sighting("a.jpg", (0, 0, 150, 50), 1, 5)], [label])


def test_draw_faces_distinguishes_non_ascii_labels():
    labels = ["Zoë", "Zoé", "Иван", "Олег", "成龙", "李娜", "a\udcff", "a\0"]
    assert len({draw_label(label).tobytes() for label in labels}) == len(labels)
    assert np.array_equal(draw_label("成\n"), draw_label(r"\u6210\n"))
    assert not np.array_equal(draw_label("ë"), draw_label(r"\xeb"))


def test_draw_faces_rejects_wrong_label_count():
    with pytest.raises(InputError, match="labels has 1 items; expected 0"):
        draw_faces(np.zeros((9, 9, 3), np.uint8), [], ["Ada"])


def test_verify_command_exits_with_error_status_for_invalid_annotate(portraits, tmp_path):
    (tmp_path / "notes.txt").write_text("text")
    for output_path in portraits[0], tmp_path / "notes.txt", "/dev/null":
        assert get_exit_status("verify", portraits[0], portraits[0], "--annotate", output_path) == 2


def test_enroll_command_takes_box(verifier, group, portraits, tmp_path):
    cv2.imwrite(str(tmp_path / "group.png"), group)
    arguments = "enroll", "--gallery", tmp_path / "gallery", "--box", "414,280,92,112"
    message = get_exit_status(*arguments, "--name", "Ada", tmp_path / "group.png", portraits[0])
    assert message == "faceverify enroll: error: --box needs --name and exactly one image file"
    assert get_exit_status(*arguments, "--name", "Ada", tmp_path / "group.png") == 0
    gallery = Gallery.load(tmp_path / "gallery", verifier)
    assert [gallery.identify(portraits[index]).name for index in (0, 5)] == [None, "Ada"]


def test_verify_command_takes_box_any_face_and_annotate(group, portraits, tmp_path, capsys):
    cv2.imwrite(str(tmp_path / "group.png"), group)
    arguments = "verify", portraits[5], tmp_path / "group.png"
    assert get_exit_status(*arguments, "--box-b", "414,280,92,112") == 0
    assert get_exit_status(*arguments, "--box-b", "46,56,92,112") == 1
    for _ in range(2):
        assert get_exit_status(*arguments, "--any-face", "--json", "--annotate", tmp_path / "marked") == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["comparison_count"] == 6
    assert (read_image(tmp_path / "marked/b-group.png") != group).any()
    cv2.imwrite(str(tmp_path / "marked/a-1.png"), group)
    assert get_exit_status(*arguments, "--any-face", "--annotate", tmp_path / "marked") == 2
    assert np.array_equal(read_image(tmp_path / "marked/a-1.png"), group)
