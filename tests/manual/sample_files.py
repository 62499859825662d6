"""A temporary clone with the input files that the manual's examples name, built from the small test sets."""

import shutil
from contextlib import chdir

import cv2

from faceverify.cli import main
from faceverify.datasets.pair_sets.cfp import CFP_ROOT, read_cfp
from faceverify.datasets.pair_sets.lfw import read_lfw
from manual.overrides import MAKE_NETS_ARGUMENTS
from manual.pages import ROOT
from support.image_datasets import write_random_image
from support.packed_datasets import encode_png, format_tsv_row, write_tsv

IDENTITY_COUNT = 12
IMAGES_PER_IDENTITY = 4
LFW_FOLD_COUNT = 4
LFW_PAIR_COUNT = 4  # genuine pairs per fold, and as many impostor pairs
CFP_STRIDE = 35  # over the 350 pairs of each class in a fold


def create_clone(root, faces):
    (root / "python").symlink_to(ROOT / "python")
    for name in ("docs", "results"):
        shutil.copytree(ROOT / name, root / name)
    with chdir(root):
        main(["make_nets", *MAKE_NETS_ARGUMENTS.split()])

    images_by_identity = [
        [cv2.imread(faces / f"orl/s{identity + 1}/{index + 1}.pgm") for index in range(IMAGES_PER_IDENTITY)]
        for identity in range(IDENTITY_COUNT)
    ]
    write_user_images(root, images_by_identity)
    write_celeba(root / "data/celeba", images_by_identity)
    write_ms_celeb(root, images_by_identity)
    write_lfw(root / "data/lfw", faces / "lfw-mini")
    write_cfp(root / "data/cfp", faces / "cfp-mini")

    genuine_pair = read_lfw(root / "data/lfw").images[:2]
    for name, image in zip(("a.jpg", "b.jpg", "photo.jpg"), (*genuine_pair, genuine_pair[0]), strict=True):
        shutil.copyfile(root / "data/lfw/lfw" / image, root / name)
    (root / "portraits").symlink_to("data/lfw/lfw")
    write_random_image(root / "photos-without-faces/pattern.png", size=(512, 512))


def write_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(path, pixels)


def write_user_images(root, images_by_identity):
    labels = []
    pairs = []
    for identity, images in enumerate(images_by_identity):
        for index, pixels in enumerate(images):
            name = f"p{identity}/{index}.jpg"
            for directory in ("photos", "people", "photos_x" if identity % 2 else "photos_y"):
                write_image(root / directory / name, pixels)
            labels.append(f"{name} {identity}")
            pairs += [f"{name},p{identity}/{other}.jpg,1" for other in range(index)]
            pairs += [f"{name},p{other}/{index}.jpg,0" for other in range(identity)]
    write_image(root / "face.jpg", images_by_identity[0][0])
    (root / "train.txt").write_text("\n".join(labels))
    (root / "pairs.csv").write_text("\n".join(pairs))


def write_celeba(directory, images_by_identity):
    """Put a third of the identities in the training partition, and the rest in the validation partition."""
    identities = []
    for identity, images in enumerate(images_by_identity):
        for index, pixels in enumerate(images):
            name = f"{(162_771 if identity % 3 else 1) + IMAGES_PER_IDENTITY * identity + index:06d}.jpg"
            write_image(directory / "img_align_celeba" / name, pixels)
            identities.append(f"{name} {identity}")
    (directory / "identity_CelebA.txt").write_text("\n".join(identities))


def write_ms_celeb(root, images_by_identity):
    rows = [
        format_tsv_row(f"m.0{identity}", encode_png(pixels))
        for identity, images in enumerate(images_by_identity)
        for pixels in images
    ]
    write_tsv(root / "MsCelebV1-Faces-Cropped.tsv", rows)
    names = [f'm.0{identity}\t"Subject {chr(65 + identity)}"@en\n' for identity in range(len(images_by_identity))]
    write_tsv(root / "Top1M_MidList.Name.tsv", names)


def write_lfw(directory, source):
    header, *rows = (source / "pairs.txt").read_text().splitlines()
    pair_count = int(header.split()[1])
    selected_rows = [
        row
        for start in range(0, 2 * pair_count * LFW_FOLD_COUNT, pair_count)
        for row in rows[start : start + LFW_PAIR_COUNT]
    ]
    directory.mkdir(parents=True)
    (directory / "pairs.txt").write_text("\n".join([f"{LFW_FOLD_COUNT} {LFW_PAIR_COUNT}", *selected_rows]))
    copy_files(read_lfw(directory).images, source / "lfw", directory / "lfw")


def write_cfp(directory, source):
    list_paths = [path.relative_to(source) for path in source.rglob("*.txt")]
    copy_files(list_paths, source, directory)
    for path in directory.glob("Protocol/Split/*/*/*.txt"):
        path.write_text("\n".join(path.read_text().splitlines()[::CFP_STRIDE]))
    copy_files(
        {image for pairs in read_cfp(directory) for image in pairs.images}, source / CFP_ROOT, directory / CFP_ROOT
    )


def copy_files(names, source, directory):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, directory / name)
