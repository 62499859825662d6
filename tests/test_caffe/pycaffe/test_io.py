import numpy as np
import pytest
from PIL import Image

import caffe
from support.bvlc_comparison import assert_same_as_bvlc


def convert_messages(values):
    io, results = caffe.io, {}
    blob = io.array_to_blobproto(values, -values)
    results["blob"] = blob.SerializeToString()
    results["data"], results["diff"] = io.blobproto_to_array(blob), io.blobproto_to_array(blob, return_diff=True)
    results["vector"] = io.arraylist_to_blobprotovector_str([values, values[0, 0]])
    results["row"] = io.blobprotovector_str_to_arraylist(results["vector"])[1]
    results["legacy"] = io.blobproto_to_array(io.caffe_pb2.BlobProto(num=1, channels=2, height=1, width=1, data=[3, 4]))
    for dtype in ("uint8", "int32", "float32"):
        datum = io.array_to_datum((values * 200).astype(dtype).transpose(2, 0, 1), np.int64(7))
        results[dtype + " datum"], results[dtype] = datum.SerializeToString(), io.datum_to_array(datum)
        results[dtype] += 1  # the array must be writable
    return results


def test_message_conversions_match_bvlc(bvlc_prefix):
    assert_same_as_bvlc(bvlc_prefix, convert_messages, np.random.default_rng(0).random((2, 3, 4), "f"), tolerance=0)


def resize_and_crop(cases):
    results = {}
    for image, size, order in cases:
        name = str((image.shape, image.dtype.name, size, order))
        results[name] = caffe.io.resize_image(image, size, order)
        results["crops " + name] = caffe.io.oversample([image, image[::-1]], (2, 3))
    return results


def test_resizing_and_cropping_match_bvlc(bvlc_prefix):
    random, cases = np.random.default_rng(1), []
    for order in (0, 1, 1, 1, 1, 2, 3, 5):
        for channels in (1, 3, 2, 4):
            # Odd sizes avoid ties between two nearest pixels.
            shape, size = 2 * random.integers(2, 20, (2, 2)) + 1
            cases.append((random.normal(50, 90, (*shape, channels)), tuple(size.tolist()), order))
    uint8_image = random.integers(0, 256, (40, 30, 3), np.uint8)
    cases += [(uint8_image, size, 1) for size in [(20, 15), (40, 30), (40, 7), (1, 1), (80, 60)]]
    cases.append((np.full((4, 4, 3), 0.3), (9, 2), 1))
    assert_same_as_bvlc(bvlc_prefix, resize_and_crop, cases)


def load_images(paths):
    return {str((path[-8:], color)): caffe.io.load_image(path, color) for path in paths for color in (True, False)}


def test_load_image_matches_bvlc(bvlc_prefix, tmp_path):
    random = np.random.default_rng(2)
    image = Image.fromarray(random.integers(0, 256, (9, 7, 4), np.uint8))
    for mode in ("1", "L", "LA", "P", "RGB", "RGBA"):
        image.convert("RGB" if mode == "P" else mode).convert(mode).save(tmp_path / f"{mode}.png")
    Image.fromarray(random.integers(0, 65536, (9, 7), np.uint16)).save(tmp_path / "deep.png")
    image.convert("L").save(tmp_path / "grey.pgm")
    rotation_exif = Image.Exif()
    rotation_exif[0x0112] = 6
    image.convert("L").save(tmp_path / "exif.jpg", exif=rotation_exif)
    assert_same_as_bvlc(bvlc_prefix, load_images, sorted(map(str, tmp_path.iterdir())))


def transform_image(image, means):
    results = {}
    for mean in means:
        transformer = caffe.io.Transformer({"data": (5, 3, 6, 8)})
        results["bare"] = transformer.preprocess("data", image)
        transformer.set_transpose("data", (2, 0, 1))
        transformer.set_channel_swap("data", (1, 2, 0))
        transformer.set_raw_scale("data", 255)
        transformer.set_mean("data", mean)
        transformer.set_input_scale("data", 0.02)
        blob = results[f"in {mean.ndim}"] = transformer.preprocess("data", image)
        results[f"out {mean.ndim}"] = transformer.deprocess("data", blob[None])
    return results


def test_transformer_matches_bvlc(bvlc_prefix):
    random = np.random.default_rng(3)
    assert_same_as_bvlc(
        bvlc_prefix, transform_image, random.random((11, 7, 3)), [random.random(s) * 99 for s in (3, (3, 6, 8))]
    )


def test_transformer_preserves_input_and_round_trips_grayscale():
    image = np.random.default_rng(4).random((4, 5, 1), "f")
    original, transformer = image.copy(), caffe.io.Transformer({"data": (1, 1, 4, 5)})
    transformer.set_transpose("data", (2, 0, 1))
    transformer.set_raw_scale("data", 256)
    np.testing.assert_array_equal(transformer.deprocess("data", transformer.preprocess("data", image)), original)
    np.testing.assert_array_equal(image, original)


@pytest.mark.parametrize(
    ("invalid_operation", "message"),
    [
        (lambda t: t.set_mean("data", np.zeros((256, 256, 3))), "one value per channel"),
        (lambda t: t.set_mean("data", np.zeros(2)), r"shape \(2,\)"),
        (lambda t: t.set_raw_scale("dta", 1), 'Did you mean "data"'),
        (lambda t: t.set_channel_swap("data", (1, 0)), "3 channels"),
        (lambda t: t.set_transpose("data", (1, 0)), "3 axes"),
        (lambda t: t.preprocess("data", np.zeros((9, 9))), "height, width, channels"),
        (lambda t: caffe.io.oversample([np.zeros((4, 4, 3))], (5, 4)), "cannot crop 5x4"),
        (lambda t: caffe.io.datum_to_array(caffe.io.caffe_pb2.Datum(data=b"x", encoded=True)), "imdecode"),
        (lambda t: caffe.io.blobproto_to_array(caffe.io.caffe_pb2.BlobProto(data=[1, 2])), "has 2 values"),
    ],
)
def test_io_rejects_invalid_arguments(invalid_operation, message):
    with pytest.raises(ValueError, match=message):
        invalid_operation(caffe.io.Transformer({"data": (1, 3, 8, 8)}))
