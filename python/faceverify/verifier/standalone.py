"""Face verification with the files of `faceverify export`. It needs only ONNX Runtime, NumPy and OpenCV.

Run `python verify.py A.jpg B.jpg [FAR]`: the exit status is 0 for the same person, 1 for different people and 2 for an
error. Or import it: `ExportedVerifier(directory).verify(cv2.imread(a), cv2.imread(b)).same`.

The settings are in pipeline.json. A point is the complex number x + iy, so a similarity transform is
`factor * point + offset`.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np


class Detection(NamedTuple):
    score: float
    points: np.ndarray  # the box's centre, the eyes, the nose tip and the mouth corners
    box_size: np.ndarray  # width and height


class Face(NamedTuple):
    embedding: np.ndarray
    quality: float
    ambiguity: str | None  # "competing_face", "off_center", "other_face" or "small"


class Decision(NamedTuple):
    same: bool
    score: float
    threshold: float


def open_session(path: Path) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cv2.getNumberOfCPUs()  # unlike the default, this obeys a container's CPU limit
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow the other session
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def warp_image(image: np.ndarray, factor: complex, offset: complex, side: int, fill_color: list[int]) -> np.ndarray:
    """Return a square of `side` pixels of the transformed `image`, low-pass filtered if it shrinks."""
    transform = np.array([[factor.real, -factor.imag, offset.real], [factor.imag, factor.real, offset.imag]])
    if (scale := abs(factor)) < 1:
        corners = (np.array([0, 1, 1j, 1 + 1j]) * (side + 5) - 3 - 3j - offset) / factor
        corners = np.column_stack([corners.real, corners.imag])
        image_size = np.array(image.shape[1::-1])
        start = np.clip(corners.min(axis=0), 0, image_size - 1).astype(int)
        stop = np.clip(corners.max(axis=0) + 1, start + 1, image_size).astype(int)
        size = np.ceil((stop - start) * min(1, 2 * scale)).astype(int)
        image = cv2.resize(image[start[1] : stop[1], start[0] : stop[0]], size.tolist(), interpolation=cv2.INTER_AREA)
        pixel_size = (stop - start) / size
        transform[:, 2] += transform[:, :2] @ (start + (pixel_size - 1) / 2)
        transform[:, :2] *= pixel_size
        if (sigma := 0.35 * np.sqrt(max(scale, 0.5) ** -2 - 1)) >= 0.3:
            image = cv2.GaussianBlur(image, (0, 0), sigma)
    return cv2.warpAffine(image, transform, (side, side), borderValue=fill_color)


class Detector:
    """Finds faces and their landmarks with the model at `path`, which is a YuNet or has a second stage."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.settings = settings
        if settings["is_yunet"]:
            self.model: Any = cv2.FaceDetectorYN.create(str(path), "", (64, 64), settings["min_score"])
        else:
            self.model = open_session(path)

    def detect_faces(self, image: np.ndarray) -> list[Detection]:
        """Return the faces in the BGR `image` by descending score."""
        settings, side = self.settings, max(image.shape[:2])
        coarse_side, tight_side = settings["coarse_side"], settings["tight_crop_side"]
        faces = self._scan_image(image, coarse_side)
        if not faces or max(face.box_size.max() for face in faces) > settings["tight_crop_fraction"] * side:
            faces = self._scan_image(image, tight_side, (coarse_side - tight_side) // 2) or faces
        if side > 2 * coarse_side:
            faces += self._scan_image(image, min(side, settings["fine_side"]))
        faces = self._suppress_overlaps(faces)
        if settings["is_yunet"]:
            return faces
        refined = (self._refine_face(image, face) for face in faces)
        return self._suppress_overlaps([face for face in refined if face and face.score >= settings["min_score"]])

    def _scan_image(self, image: np.ndarray, longer_side: int, padding: int = 0) -> list[Detection]:
        size = np.array(image.shape[1::-1])
        new_size = np.maximum(1, np.rint(size * longer_side / size.max())).astype(int)
        interpolation = cv2.INTER_AREA if longer_side < size.max() else cv2.INTER_LINEAR
        resized = cv2.resize(image, new_size.tolist(), interpolation=interpolation)
        total = 2 * padding + -(new_size + 2 * padding) % self.settings["side_multiple"]
        (left, top), (right, bottom) = (total // 2).tolist(), (total - total // 2).tolist()
        color = self.settings["padding_color"]
        padded = cv2.copyMakeBorder(resized, top, bottom, left, right, cv2.BORDER_CONSTANT, value=color)
        faces = []
        for score, points, box_size in self._predict_faces(padded):
            xy = (np.column_stack([points.real - left, points.imag - top]) + 0.5) * size / new_size - 0.5
            if ((xy[0] >= 0) & (xy[0] < size)).all():
                faces.append(Detection(score, xy @ [1, 1j], box_size * size / new_size))
        return faces

    def _predict_faces(self, image: np.ndarray) -> list[Detection]:
        settings = self.settings
        if settings["is_yunet"]:
            self.model.setInputSize(image.shape[1::-1])
            rows = self.model.detect(image)[1]
            return [
                Detection(row[14], np.append(row[:2] + row[2:4] / 2, row[4:14]).reshape(6, 2) @ [1, 1j], row[2:4])
                for row in ([] if rows is None else rows.astype(float))
            ]
        pixels = (image.transpose(2, 0, 1)[None].astype(np.float32) - settings["pixel_mean"]) * settings["pixel_scale"]
        score_map, geometry = self.model.run(["score", "geometry"], {"data": pixels})
        rows, columns = np.nonzero(score_map[0, 0] >= settings["candidate_min_score"])
        scores, values = score_map[0, 0, rows, columns], geometry[0][:, rows, columns].T.astype(float)
        stride, unit = settings["stride"], settings["length_unit"]
        offsets = (values[:, 0:12:2] + 1j * values[:, 1:12:2]) * unit
        points = offsets + (stride * (columns + 1j * rows) + (stride - 1) / 2 * (1 + 1j))[:, None]
        box_sizes = np.exp(values[:, 12:]) * unit
        faces = []
        remaining = np.argsort(-scores, kind="stable")
        while len(remaining):  # cells with similar points vote for one face
            best = remaining[0]
            size = box_sizes[best].max()
            is_vote = np.abs(points[remaining] - points[best]).mean(axis=1) <= settings["max_vote_distance"] * size
            is_vote[0] = True
            votes, remaining = remaining[is_vote], remaining[~is_vote]
            distances = np.square(np.abs(offsets[votes, 0]) / np.clip(0.2 * size, 0.75 * stride, 2 * stride))
            weights = scores[votes] * np.exp(distances.min() - distances)
            weights /= weights.sum()
            faces.append(Detection(float(scores[best]), weights @ points[votes], weights @ box_sizes[votes]))
        return faces

    def _refine_face(self, image: np.ndarray, face: Detection) -> Detection | None:
        """Detect `face` again, in an upright crop of fixed size."""
        settings, side = self.settings, self.settings["refinement_side"]
        axis = face.points[4:].mean() - face.points[1:3].mean()
        factor = settings["refinement_face_size"] / face.box_size.max() * np.exp(-1j * np.angle(axis / 1j))
        center = (side - 1) / 2 * (1 + 1j)
        offset = center - factor * face.points[0]
        crop = warp_image(image, factor, offset, side, settings["padding_color"])
        for score, points, box_size in self._predict_faces(crop):
            if abs(points[0] - center) <= settings["max_refinement_shift"] * box_size.max():
                cosine, sine = (1 / factor).real, (1 / factor).imag
                box_size = np.hypot(cosine * box_size, sine * box_size[::-1])
                return Detection(score, (points - offset) / factor, box_size)
        return None

    def _suppress_overlaps(self, faces: list[Detection]) -> list[Detection]:
        def compute_overlap(a: Detection, b: Detection) -> float:
            shift = a.points[0] - b.points[0]
            sides = (a.box_size + b.box_size) / 2 - np.abs([shift.real, shift.imag])
            intersection = sides.clip(0, np.minimum(a.box_size, b.box_size)).prod()
            return intersection / min(a.box_size.prod(), b.box_size.prod())

        selected: list[Detection] = []
        for face in sorted(faces, key=lambda face: -face.score):
            if all(compute_overlap(face, other) <= self.settings["max_overlap"] for other in selected):
                selected.append(face)
        return selected


class ExportedVerifier:
    """Makes the decisions of the verifier that was exported to `directory`. Use one instance per thread."""

    def __init__(self, directory: str | Path) -> None:
        self.settings = json.loads(Path(directory, "pipeline.json").read_text(encoding="utf-8"))
        self.quality = {name: np.array(value, np.float32) for name, value in self.settings["quality"].items()}
        self.detector = Detector(Path(directory, "detector.onnx"), self.settings["detector"])
        self.encoder = open_session(Path(directory, "verifier.onnx"))

    def verify(self, a: np.ndarray | Face, b: np.ndarray | Face, far: float | None = None) -> Decision:
        """Compare two BGR images, or results of `embed_image`, at the false-accept rate `far`.

        Raises ValueError for an image without a face, or for a match of faces that are too poor or ambiguous.
        """
        face_a, face_b = (item if isinstance(item, Face) else self.embed_image(item) for item in (a, b))
        far = self.settings["default_far"] if far is None else far
        thresholds = [threshold for rate, threshold in self.settings["thresholds"] if rate <= far * (1 + 1e-6)]
        if not thresholds or far > 0.5:
            raise ValueError(f"far must be a fraction from 1e-6 to 0.5, not {far}")
        threshold = thresholds[-1]
        pair_quality = 1 - np.sqrt((1 - face_a.quality) * (1 - face_b.quality))
        is_too_poor = pair_quality < self.settings["quality"]["min_pair_quality"]
        if pair_quality < 1 and not is_too_poor:
            fisher = np.arctanh(threshold)
            margin = self.quality["margin"] * (1 - pair_quality) * max(1, fisher / self.quality["reference_threshold"])
            threshold = max(threshold, min(np.tanh(fisher + margin), self.settings["max_threshold"]))
        score = float(np.clip(face_a.embedding @ face_b.embedding, -1, 1))
        ambiguities = face_a.ambiguity, face_b.ambiguity
        if score >= threshold and is_too_poor:
            raise ValueError(f"both faces are too degraded to verify: their pair quality is {pair_quality:.2f}")
        is_doubtful = all(ambiguities) and ("off_center" in ambiguities or "other_face" in ambiguities)
        if score >= threshold and ("competing_face" in ambiguities or is_doubtful):
            raise ValueError(
                f"the face may be a bystander or a portrait, not the subject: the ambiguities are {ambiguities}"
            )
        return Decision(bool(score >= threshold), score, float(threshold))

    def embed_image(self, image: np.ndarray) -> Face:
        """Return the largest central face of the uint8 BGR `image`. Raises ValueError if it has none."""
        if not isinstance(image, np.ndarray) or image.dtype != np.uint8 or image.shape[2:] != (3,):
            raise ValueError("expected a uint8 array of shape (height, width, 3); cv2.imread gives None for a bad file")
        landmarks, ambiguity = self._select_subject(image)
        settings = self.settings["alignment"]
        template = np.array(settings["template"]) @ [1, 1j]
        centered = landmarks - landmarks.mean()
        factor = np.vdot(centered, template) / np.vdot(centered, centered)
        offset = template.mean() - factor * landmarks.mean()
        aligned = warp_image(image, factor, offset, settings["stored_size"], settings["fill_color"])
        start = (settings["stored_size"] - settings["input_size"]) // 2
        crop = slice(start, start + settings["input_size"])
        pixels = aligned[crop, crop].transpose(2, 0, 1)[None].astype(np.float32)
        embedding = self.encoder.run(["embedding"], {"face": pixels})[0][0]
        return Face(embedding, self._compute_quality(embedding, aligned), ambiguity)

    def _select_subject(self, image: np.ndarray) -> tuple[np.ndarray, str | None]:
        """Return the landmarks of the most prominent face in `image`, and why it may not be the subject."""
        settings, (height, width) = self.settings["subject"], image.shape[:2]
        faces = self.detector.detect_faces(image)
        if not faces:
            raise ValueError("no face was found")

        def compute_distances(centers: np.ndarray) -> np.ndarray:
            return np.hypot(centers.real / width - 0.5, centers.imag / height - 0.5)

        faces = [face for face in faces if face.score >= settings["min_relative_score"] * faces[0].score]
        faces.sort(key=lambda face: -face.box_size.max() * (1 - compute_distances(face.points[0])) ** 2)
        landmarks = np.array([face.points[1:] for face in faces])
        eyes, mouths = landmarks[:, :2].mean(axis=1), landmarks[:, 3:].mean(axis=1)
        centers, sides = (eyes + mouths) / 2, settings["box_ratio"] * np.abs(mouths - eyes)
        is_large = sides >= settings["min_other_face_fraction"] * sides[0]
        centers, sides = centers[is_large], sides[is_large]
        distances, max_distance = compute_distances(centers), settings["max_central_distance"]
        prominences = sides * (1 - distances) ** 2
        offset = abs(centers[0] - complex(width, height) / 2)
        is_off_center = distances[0] > max_distance and offset > settings["max_central_face_offset"] * sides[0]
        is_as_central = distances[1:] < distances[0] + settings["competitor_distance_tolerance"]
        is_as_prominent = prominences[1:] >= settings["min_competitor_prominence"] * prominences[0]
        if (is_as_central | is_as_prominent | (sides[1:] > sides[0])).any():
            return landmarks[0], "competing_face"
        if is_off_center or len(sides) > 1:
            return landmarks[0], "off_center" if is_off_center else "other_face"
        return landmarks[0], "small" if sides[0] < settings["min_subject_fraction"] * min(height, width) else None

    def _compute_quality(self, embedding: np.ndarray, aligned: np.ndarray) -> float:
        model = self.quality
        if "min_sharpness" in model:
            grey = cv2.cvtColor(aligned, cv2.COLOR_BGR2GRAY).astype(np.float32)
            small = cv2.resize(grey, (64, 64), interpolation=cv2.INTER_AREA)
            return float(
                np.abs(small - cv2.GaussianBlur(small, (0, 0), 1))[16:48, 16:48].mean() >= model["min_sharpness"]
            )
        novelty = np.log(max(1 - np.square(model["basis"] @ embedding).sum(), model["min_novelty"]))
        return float(1 - np.clip(model["coefficients"] @ [(model["centroids"] @ embedding).max(), novelty, 1], 0, 1))


def parse_far(text: str) -> float:
    far = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if far > 0.1 and not text.endswith("%"):
        raise ValueError(f"a FAR of {text} would accept {far:.0%} of impostor pairs; did you mean {text}%?")
    return far


def embed_file(verifier: ExportedVerifier, path: str) -> Face:
    image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)
    if image is None:
        raise ValueError(f"{path} is corrupt, or not an image")
    try:
        return verifier.embed_image(image)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def main(arguments: list[str]) -> int:
    try:
        if len(arguments) not in (2, 3):
            raise ValueError(f"expected the arguments IMAGE IMAGE [FAR], got {len(arguments)}")
        far = parse_far(arguments[2]) if len(arguments) == 3 else None
        verifier = ExportedVerifier(Path(__file__).parent)
        decision = verifier.verify(embed_file(verifier, arguments[0]), embed_file(verifier, arguments[1]), far)
    except Exception as error:  # an uncaught one would exit with 1, which is a decision
        print(json.dumps({"error": str(error)}))
        return 2
    print(json.dumps(decision._asdict()))
    return 0 if decision.same else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
