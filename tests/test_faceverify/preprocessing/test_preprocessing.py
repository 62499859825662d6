import shutil

import cv2
import numpy as np
import pytest

from caffe.system.parallel import map_in_threads
from faceverify.config import Preprocessing
from faceverify.errors import InputError
from faceverify.images import SourceImage, list_images, read_image
from faceverify.preprocessing.crop_faces import crop_faces
from faceverify.preprocessing.face_cropper import FaceCropper
from faceverify.preprocessing.metadata import read_preprocessing
from faceverify.preprocessing.transforms import extract_test_crops, normalize_pixels
from support.image_datasets import (
    read_records,
    run_prepare_data,
    run_pycaffe,
    write_image_directory,
    write_random_image,
)


@pytest.mark.parametrize(
    ("shape", "face_crop", "crop_method", "box"),
    [
        ((218, 178), "auto", "celeba", np.s_[68:192, 27:151]),
        ((250, 250), "auto", "lfw", np.s_[67:197, 61:191]),
        ((178, 218), "auto", "whole", np.s_[:, :]),
        ((250, 250), "whole", "whole", np.s_[:, :]),
        ((500, 500), "lfw", "lfw", np.s_[134:394, 122:382]),
        ((1, 1), "celeba", "celeba", np.s_[:, :]),
    ],
)
def test_cropper_selects_face_box_by_size_or_name(shape, face_crop, crop_method, box):
    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    face = FaceCropper(Preprocessing(34, "none", face_crop=face_crop))(image)
    assert face.crop_method == crop_method
    np.testing.assert_array_equal(face.pixels, cv2.resize(image[box], (34, 34), interpolation=cv2.INTER_AREA))


@pytest.mark.parametrize("shape", [(510, 510), (100, 510), (510, 100)])
def test_downscaling_averages_pixels(shape):
    image = np.zeros((*shape, 3), np.uint8)
    np.moveaxis(image, np.argmax(shape), 0)[1::3] = 255
    assert np.abs(FaceCropper(Preprocessing(detector="none"))(image).pixels - 85.0).max() <= 1


@pytest.mark.parametrize("detector", ["npd", "none"])
def test_cropper_positions_lfw_eyes_at_eye_level(faces, detector):
    directory = faces / "lfw-mini"
    cropper = FaceCropper(Preprocessing(detector=detector))
    crops = [cropper(read_image(directory / path)).pixels for path in list_images(directory)[:150]]
    brightness = np.mean(crops, axis=(0, 3))[30:110, 45:125].mean(axis=1)
    assert (30 + brightness.argmin()) / 170 == pytest.approx(0.35, abs=0.04)


def test_extraction_input_matches_bvlc_data_layer(bvlc_prefix, faces, tmp_path):
    source = write_image_directory(tmp_path / "images", [15, 15])
    for index, size in enumerate([(178, 218), (250, 250)] * 15):
        write_random_image(source / "p02" / f"{index}.png", index, size)
    for identity in ("s1", "s2", "s3", "s4", "s5", "s6"):
        shutil.copytree(faces / "orl" / identity, source / identity, copy_function=shutil.copyfile)
    output_directory = run_prepare_data(source, tmp_path / "out", "--input-size", "48")
    script = "net = caffe.Net(sys.argv[1], caffe.TEST); net.forward(); np.save(sys.argv[2], net.blobs['data'].data)"
    run_pycaffe(bvlc_prefix, script, output_directory / "cbvgg_train_val.prototxt", tmp_path / "data.npy")
    preprocessing = read_preprocessing(output_directory / "cbvgg_deploy.prototxt", 48)
    crop_methods = set()
    records = read_records(output_directory / "val_lmdb")
    for (name, _, _), blob in zip(records, np.load(tmp_path / "data.npy"), strict=True):
        face = FaceCropper(preprocessing)(read_image(source / name))
        crop_methods.add(face.crop_method)
        crops = extract_test_crops(face.pixels, 48, 1)
        np.testing.assert_array_equal(normalize_pixels(crops, preprocessing)[0], blob.transpose(1, 2, 0))
    assert crop_methods == {"detected", "missed"}


def test_ten_crops_match_bvlc_oversample(bvlc_prefix, tmp_path):
    cases = [(170, 160), (51, 48), (34, 32), (35, 33), (32, 32)]
    images = [np.random.default_rng(0).integers(0, 256, (stored, stored, 3), np.uint8) for stored, _ in cases]
    np.savez(tmp_path / "in.npz", *images)
    script = f"""
images = np.load('in.npz')
np.savez('out.npz', *[caffe.io.oversample([images['arr_%d' % i]], (s, s)) for i, (_, s) in enumerate({cases})])"""
    run_pycaffe(bvlc_prefix, script, cwd=tmp_path)
    for image, (_, size), expected in zip(images, cases, np.load(tmp_path / "out.npz").values(), strict=True):
        np.testing.assert_array_equal(extract_test_crops(image, size, 10), expected)
        np.testing.assert_array_equal(extract_test_crops(image, size, 1), expected[4:5])
        np.testing.assert_array_equal(extract_test_crops(image, size, 2), expected[[4, 9]])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("170", "100", "smaller than the net's input"),
        ('"npd"', '"haar"', "detector is 'haar'"),
        ("94, ", "", "three finite numbers"),
        ("94", '"a"', "three finite numbers"),
        ("94", "1e999", "three finite numbers"),
        ("[94, 105, 129]", "104", "three finite numbers"),
        ("0.0078125", '"1/128"', "scale must be a finite number"),
        (', "scale": 0.0078125', "", "'scale' is missing"),
        ("}", ', "rgb": "yes"}', "rgb and align must be true or false"),
        ("}", ', "bgr": false}', "'bgr' is not one of the keys"),
        ("}", ', "align": true}', "align needs landmarks"),
        ('"mean"', '"average"', "'mean' is missing"),
        ('"scale"', '"scales"', "scales"),
        ("}", "", "Expecting"),
    ],
)
def test_read_preprocessing_rejects_invalid_directive(tmp_path, old, new, message):
    deploy = tmp_path / "deploy.prototxt"
    deploy.write_text("# preprocessing: " + Preprocessing().to_json().replace(old, new))
    with pytest.raises(InputError, match=rf"deploy\.prototxt: in the line .*{message}"):
        read_preprocessing(deploy, 160)


@pytest.mark.parametrize("chunk_size", [1, 3])
def test_crop_faces_preserves_order_and_reports_unreadable_images(tmp_path, caplog, chunk_size):
    paths = [write_random_image(tmp_path / f"{seed}.png", seed) for seed in range(5)]
    paths[2].write_bytes(b"corrupt")
    arguments = paths, lambda path: SourceImage(read_image(path)), FaceCropper(Preprocessing(detector="none"))
    results = list(crop_faces(*arguments, lambda path, image, face: path.stem, chunk_size=chunk_size))
    assert [result for _, _, result in results] == ["0", "1", None, "3", "4"]
    assert caplog.text.count("2.png is corrupt") == 1
    with pytest.raises(InputError, match=r"2\.png is corrupt"):
        list(crop_faces(*arguments, skip_unreadable=False, chunk_size=chunk_size))


def test_map_in_threads_preserves_order_and_bounds_prefetch():
    items = iter(range(1000))
    results = map_in_threads(lambda item: -item, items, buffer_size=5)
    assert [next(results) for _ in range(20)] == [-item for item in range(20)]
    assert next(items) <= 25
