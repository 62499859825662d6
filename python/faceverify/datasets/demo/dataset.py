"""The description of a demo data set, and its image writer."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

TRAIN, TEST = "train", "test"


@dataclass(frozen=True)
class DemoDataset:
    """The location and the counts of a demo data set.

    `directory` has the identity-disjoint subdirectories TRAIN and TEST.
    """

    directory: Path
    train_identity_count: int
    train_image_count: int
    test_identity_count: int
    test_image_count: int
    has_cfp_layout: bool
    notes: list[str]  # caveats to print with the scores

    def describe(self) -> str:
        train = f"Training: {self.train_image_count:,} images of {self.train_identity_count:,} identities."
        test = f"Test: {self.test_image_count:,} images of {self.test_identity_count:,} other identities."
        return "\n".join([*self.notes, f"{train} {test}"])


def write_jpeg(path: Path, pixels: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(".jpg", pixels)[1].tobytes())
