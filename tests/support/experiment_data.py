"""Synthetic data sets in the layouts that `reproduce` reads. An image is its identity's 4x4 pattern plus noise."""

import itertools

import cv2
import numpy as np

FOLD_IDENTITIES = np.arange(18).reshape(3, 6).tolist()


def write_face(path, identity, image_index):
    pattern = np.random.default_rng(identity).uniform(0, 255, (4, 4, 3))
    noise = np.random.default_rng([identity, image_index]).normal(0, 90, (4, 4, 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), cv2.resize(np.clip(pattern + noise, 0, 255).astype(np.uint8), (36, 36)))


def write_experiment_data(directory):
    for identity, index in itertools.product(range(16), range(10)):
        write_face(directory / f"train/t{identity}/{index}.jpg", 1000 + identity, index)
    write_face(directory / "train/Person_A/1.jpg", 0, 9)  # an LFW identity
    write_lfw(directory / "lfw")
    write_cfp(directory / "cfp")
    return directory


def write_lfw(directory):
    lines = [f"{len(FOLD_IDENTITIES)} {3 * len(FOLD_IDENTITIES[0])}"]
    for identities in FOLD_IDENTITIES:
        names = [f"Person_{chr(65 + identity)}" for identity in identities]
        for (identity, name), number in itertools.product(zip(identities, names, strict=True), (1, 2, 3)):
            write_face(directory / f"lfw/{name}/{name}_{number:04d}.jpg", identity, number)
        lines += [f"{name} {a} {b}" for name in names for a, b in itertools.combinations((1, 2, 3), 2)]
        lines += [f"{name} {shift} {names[index - shift]} 1" for index, name in enumerate(names) for shift in (1, 2, 3)]
    (directory / "pairs.txt").write_text("\n".join(lines))


def write_cfp(directory):
    """Write a CFP data set to `directory`, with two images per identity and view.

    Their list numbers are 2 * identity + 1 and 2 * identity + 2.
    """
    (directory / "Protocol").mkdir(parents=True)
    for offset, (letter, view) in enumerate({"F": "frontal", "P": "profile"}.items()):
        lines = []
        for identity, number in itertools.product(itertools.chain(*FOLD_IDENTITIES), (1, 2)):
            image = f"Data/Images/{identity:03d}/{view}/{number:02d}.jpg"
            write_face(directory / image, 500 + identity, 2 * offset + number)
            lines.append(f"{2 * identity + number} ../{image}")
        (directory / f"Protocol/Pair_list_{letter}.txt").write_text("\n".join(lines))
        for fold, identities in enumerate(FOLD_IDENTITIES, 1):
            split_directory = directory / f"Protocol/Split/F{letter}/{fold:02d}"
            split_directory.mkdir(parents=True)
            for kind, second_identities in (("same", identities), ("diff", identities[1:] + identities[:1])):
                pairs = (f"{2 * a + 1},{2 * b + 2}" for a, b in zip(identities, second_identities, strict=True))
                (split_directory / f"{kind}.txt").write_text("\n".join(pairs))
