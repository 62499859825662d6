"""Identity sampling, and exclusion of test identities from training."""

from collections import Counter

import cv2
import numpy as np
import pytest

from faceverify.datasets.identities.duplicates import DuplicateFinder, compute_thumbnails
from faceverify.datasets.identities.names import normalize_name, read_name_list
from faceverify.datasets.training_sets.formats import open_dataset
from faceverify.images import SourceImage, list_images, read_image
from faceverify.preparation.exclusion import Exclusion, KnownPhotos
from faceverify.preparation.identity_sampling import shuffle_candidates
from support.image_datasets import (
    run_prepare_data,
    write_image_directory,
    write_named_identities,
    write_random_image,
    write_text,
)
from support.packed_datasets import (
    create_png,
    create_random_image,
    encode_png,
    encode_recordio_payload,
    format_tsv_row,
    read_class_names,
    read_exclusion_reasons,
    read_stored_images,
    write_recordio,
    write_tsv,
)


def degrade_image(image, rng, max_trim=0.05):
    """Trim each border of `image` by up to `max_trim`, downscale it, and re-encode it as a low-quality JPEG."""
    top, bottom, left, right = (rng.uniform(0, max_trim, 4) * np.repeat(image.shape[:2], 2)).astype(int)
    region = image[top : image.shape[0] - bottom, left : image.shape[1] - right]
    downscaled = cv2.resize(region, None, fx=0.6, fy=0.6, interpolation=cv2.INTER_AREA)
    return cv2.imdecode(cv2.imencode(".jpg", downscaled, [cv2.IMWRITE_JPEG_QUALITY, 60])[1], cv2.IMREAD_COLOR)


def test_sampling_selects_complete_identities_after_exclusion(tmp_path):
    source = write_image_directory(tmp_path / "images", [3] * 12)
    for path in source.glob("p0[0-2]/*"):
        path.write_bytes(b"corrupt")
    names = write_text(tmp_path / "names.txt", "p03\np04\n")
    options = ["--people", "4", "--exclude", names, "--seed"]
    samples = [read_class_names(run_prepare_data(source, tmp_path / "out", *options, seed)) for seed in "0012"]
    assert samples[0] == samples[1] != samples[2]
    assert all(len(sample) == 4 and min(sample) >= "p05" for sample in samples)
    stored_labels = [label for label, _ in read_stored_images(tmp_path / "out").values()]
    assert Counter(stored_labels) == dict.fromkeys(samples[3], 3)
    for count, message in [("8", "requests 8 .* has 7, after --exclude removed 2"), ("11", "requests 11 .* has 10")]:
        with pytest.raises(SystemExit, match=message):
            run_prepare_data(source, tmp_path / "out", *options, "0", "--people", count)


def test_sampling_is_uniform_over_identities(tmp_path):
    source = open_dataset(write_image_directory(tmp_path, [1, 1, 1, 9]))
    first_counts = Counter(shuffle_candidates(source, [], np.random.default_rng(seed))[0] for seed in range(800))
    assert all(160 < first_counts[identity] < 240 for identity in range(4))


@pytest.mark.parametrize(
    "spellings",
    [
        ("Renee_Zellweger", "RENÉE ZELLWEGER", "rene\u0301e-zellweger", '"Renée Zellweger"@en'),
        ("Lech_Walesa", "Lech Wałęsa"),
        ("Shaquille_ONeal", "Shaquille O'Neal"),
        ("Chris_Evans", "Chris Evans (actor)"),
    ],
)
def test_normalize_name_unifies_spellings(spellings):
    assert {normalize_name(name) for name in spellings} == {spellings[0].replace("_", "").lower()}


def test_normalize_name_drops_identifiers_and_separates_distinct_names():
    assert [normalize_name(name) for name in ("001", "m.0107_f", "成龙")] == ["", "", "成龙"]
    assert normalize_name("George W Bush") != normalize_name("George HW Bush")


@pytest.mark.parametrize(
    "text",
    [
        "Zoë Ball\n50 Cent\n",
        "\ufeffname\r\n\r\nzoe_ball\r\n 50_Cent",
        "2\nZoe_Ball\t3\n50_Cent\t1\n",
        "Zoe_Ball 1 50_Cent 2\n",
        'id,name\n1,"Zoë Ball"\n2,"50 Cent"\n',
        "Zoe Ball; 50 Cent\n",
        "1. Zoe Ball\n2 50 Cent\n",
    ],
)
def test_name_list_reader_accepts_format_variants(tmp_path, text):
    names = set(map(normalize_name, read_name_list(write_text(tmp_path / "names.txt", text))))
    assert {"zoeball", "50cent"} <= names and not {"zoe", "ball", "cent"} & names


def test_lfw_and_cfp_have_known_name_overlap(faces):
    lfw, cfp = Exclusion.read([faces / "lists/lfw/people.txt"]), Exclusion.read([faces / "cfp-mini"])
    assert len(cfp.names) == 500 and len(lfw.names.keys() & cfp.names.keys()) >= 176
    assert Exclusion.read([faces / "cfp-mini/Data/Images"]).names.keys() == cfp.names.keys()


def test_exclusion_matches_by_name_and_by_image(tmp_path, capsys):
    source = write_named_identities(tmp_path / "images", ["Zoë Ball", "amare stoudemire", "Alias", "001", "Retained"])
    write_random_image(tmp_path / "lfw/lfw/Zoe_Ball/Zoe_Ball_0001.jpg", 90)
    write_random_image(tmp_path / "cfp/Data/Images/001/frontal/01.jpg", 91)
    (tmp_path / "cfp/Data/list_name.txt").write_text("Amar'e Stoudemire\n")
    copy = write_random_image(tmp_path / "CACD_VS/0000_0.jpg", [2, 1], size=(120, 150))
    (tmp_path / "CACD_VS/0000_1.jpg").write_bytes(b"corrupt")
    test_sets = [tmp_path / name for name in ("lfw", "cfp", "CACD_VS")]
    output_directory = run_prepare_data(source, tmp_path / "out", "--exclude", *test_sets)
    expected = {"Zoë Ball": "name", "amare stoudemire": "name", "Alias": "image"}
    assert read_exclusion_reasons(output_directory) == expected
    assert {identity for identity, _ in read_stored_images(output_directory).values()} == {"001", "Retained"}
    output = capsys.readouterr()
    assert "Excluded test identities: 3" in output.out and f"Alias/1.png is {copy}" in output.out
    assert "0000_1.jpg is corrupt" in output.err


def test_exclusion_reads_ms_celeb_names_from_column_or_table(tmp_path):
    excluded = write_text(tmp_path / "names.txt", "Zoe_Ball\n")
    table = write_text(tmp_path / "mids.tsv", 'm.01\t"Зои Болл"@ru\nm.01\t"Zoë Ball"@en\nm.02\t"Al"@en\n')
    names = {"m.01": "Zoë Ball", "m.02": "Al", "m.03": "Bo"}
    named_tsv = write_tsv(tmp_path / "6.tsv", [format_tsv_row(mid, create_png(0), names[mid]) for mid in names] * 2)
    unnamed_tsv = write_tsv(tmp_path / "7.tsv", [format_tsv_row(mid, create_png(0)) for mid in names] * 2)
    directory = write_named_identities(tmp_path / "unpacked", names)
    for source, options in [(named_tsv, []), (unnamed_tsv, ["--names", table]), (directory, ["--names", table])]:
        run_prepare_data(source, tmp_path / "out", "--exclude", excluded, *options)
        assert read_exclusion_reasons(tmp_path / "out") == {"m.01": "name"}
    for options, message in [([], "no names; pass them with --names"), (["--names", excluded], "matches no identity")]:
        with pytest.raises(SystemExit, match=message):
            run_prepare_data(unnamed_tsv, tmp_path / "out", "--exclude", excluded, *options)


def test_exclusion_matches_list_label_by_unique_directory_name(tmp_path):
    images = list_images(write_named_identities(tmp_path, ["Ada", "Shared"]))
    labels = zip([*images, write_random_image(tmp_path / "last.png").name], "01223", strict=True)
    path = write_text(tmp_path / "list.txt", "".join(f"{image} {label}\n" for image, label in labels))
    names = write_text(tmp_path / "names.txt", "Ada\nShared\n")
    assert [overlap.person for overlap in Exclusion.read([names]).find_name_matches(open_dataset(path), None)] == ["2"]


def test_exclusion_removes_identity_with_one_duplicate(tmp_path, capsys):
    payloads = {key: encode_recordio_payload(key % 3, create_png(key)) for key in range(120)}
    pack = write_recordio(tmp_path / "pack", payloads)
    write_random_image(tmp_path / "test/a.png", 100)
    output_directory = run_prepare_data(pack, tmp_path / "out", "--exclude", str(tmp_path / "test"))
    assert read_exclusion_reasons(output_directory) == {"1": "image"}
    assert read_class_names(output_directory) == ["0", "2"]
    assert "have no names" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "message"), [("absent", "no such directory"), ("empty", "no names, images or identity labels")]
)
def test_exclusion_rejects_missing_or_empty_test_set(tmp_path, name, message):
    (tmp_path / "empty").mkdir()
    source = write_image_directory(tmp_path / "images", [2, 2])
    with pytest.raises(SystemExit, match=message):
        run_prepare_data(source, tmp_path / "out", "--exclude", tmp_path / name)


# CFP itself contains some images twice, at other sizes and tones. These are model-labelled.
CFP_COPIES = ["013/frontal/09", "014/frontal/09", "015/frontal/07", "017/frontal/10", "019/frontal/08"]


@pytest.mark.parametrize(("name", "copies"), [("lfw-mini/lfw", []), ("cfp-mini/Data/Images", CFP_COPIES)])
def test_duplicate_search_finds_copies_without_false_positives(faces, name, copies):
    paths = [faces / name / image for image in list_images(faces / name)[:300]]
    rng = np.random.default_rng(0)
    index = KnownPhotos(paths[::2])
    is_found = [index.original_of(SourceImage(degrade_image(read_image(path), rng))) == path for path in paths[::2]]
    assert sum(is_found) >= 0.95 * 150
    matched = [path for path in paths[1::2] if index.original_of(SourceImage(read_image(path)))]
    assert matched == [faces / name / f"{copy}.jpg" for copy in copies]


def test_duplicate_search_rejects_blank_image_and_other_face():
    original = create_random_image(0, (96, 96))
    blank = np.full((96, 96, 3), 128, np.uint8)
    finder = DuplicateFinder(compute_thumbnails(blank) + compute_thumbnails(original))
    other = original.copy()
    other[36:60, 36:60] = create_random_image(1, (96, 96))[36:60, 36:60]
    matches = [finder.find_duplicate(compute_thumbnails(image)[0]) for image in (original, blank, other)]
    assert matches == [1, None, None]


@pytest.mark.parametrize("crop", [np.s_[68:192, 27:151], np.s_[30:210, 15:163], np.s_[60:196, 36:142]])
def test_duplicate_search_finds_tight_crop_of_celeba_image(tmp_path, crop):
    original = cv2.resize(np.random.default_rng(0).integers(0, 256, (20, 16, 3), np.uint8), (178, 218))
    path = tmp_path / "crop.png"
    path.write_bytes(encode_png(original[crop]))
    assert KnownPhotos([path]).original_of(SourceImage(original)) == path
