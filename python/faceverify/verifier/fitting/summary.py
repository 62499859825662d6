"""The result of a fit, as text and as an HTML report."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from faceverify.datasets.image_dataset import ImageDataset
from faceverify.preprocessing.face_cropper import FaceCropper
from faceverify.report import Metric, Photos, Report, Result, Table
from faceverify.verifier.fitting.face_dataset import ExcludedImages
from faceverify.verifier.fitting.model_calibration import MIN_MARGIN_IDENTITIES
from faceverify.verifier.fitting.model_selection import Candidate
from faceverify.verifier.image_quality import MIN_PAIR_QUALITY, compute_sharpness
from faceverify.verifier.model_directory import VerifierModel
from faceverify.verifier.results import OperatingPoint, Rate, format_percent, format_rates, get_operating_point

REPORTED_FARS = (0.1, 0.01, 0.001, 0.0001)
MAX_POOR_FRACTION = 0.1  # of the calibration faces, above which a warning is shown
MAX_LISTED_DUPLICATES = 3


@dataclass(frozen=True, eq=False)
class FitResult:
    """The fitted `model`, the `candidate` that it was calibrated from, and the images that were `excluded`."""

    model: VerifierModel
    candidate: Candidate
    excluded: ExcludedImages
    is_labelled: bool

    @property
    def operating_point(self) -> OperatingPoint:
        return get_operating_point(self.model.operating_points, self.model.far)

    def format_summary(self) -> str:
        """Return the text that `faceverify fit` prints."""
        point = self.operating_point
        lines = self.excluded.format_notes()
        if self.candidate.trials:
            lines.append(f"{self._describe_trials()}:")
        for step, before, after, outcome in self._list_trial_rows():
            lines.append(f"  {step:<32}{before:>6} -> {after:<7}{outcome}")
        lines += [*self.candidate.skipped_steps, self._describe_data()]
        lines.append(f"Threshold for a false-accept rate of {format_percent(point.far)}: {point.threshold:.3f}")
        if self.is_labelled:
            lines.append(format_rates(point.false_accepts, point.true_accepts))
        if self.is_labelled and self.candidate.held_out_set.identity_count >= MIN_MARGIN_IDENTITIES:
            lines.append("The threshold is set for impostors who look alike, and rises for a pair of degraded faces.")
        return "\n".join(lines + [f"Caution: {warning}" for warning in self._generate_warnings()])

    def build_report(self, source: ImageDataset, cropper: FaceCropper) -> Report:
        """Return the content of the HTML report.

        Images with no detected face are reloaded from `source` and centre-cropped with `cropper`.
        """
        dataset = self.candidate.held_out_set
        faces = dict(zip(dataset.image_names, dataset.faces, strict=True))

        def get_crop(name: str) -> np.ndarray:
            if name in faces:
                return faces[name]
            return cropper.crop_center(source.load_image(self.excluded.missed[name]).pixels).pixels

        images = Photos(
            dataset.image_names.tolist(),
            crop=get_crop,
            missed=sorted(self.excluded.missed) if cropper.preprocessing.detector != "none" else None,
            missed_note="These images were excluded, as the verifier would reject them.",
            people=dataset.identity_names.tolist() if self.is_labelled else None,
            vectors=self.candidate.embeddings,
        )
        tables = [self._build_threshold_table()] if self.is_labelled else []
        if trial_rows := self._list_trial_rows():
            caption = f"{self._describe_trials()}."
            tables.append(Table("Steps", ["Step", "Without", "With", "Outcome"], trial_rows, caption))
        if excluded_rows := self.excluded.list_table_rows():
            tables.append(Table("Excluded images", ["Image", "Reason"], excluded_rows))
        return Report(
            title=f"Verifier fitted to {source.path.resolve().name}",
            summary=f"{self._describe_data()} The threshold is {self.operating_point.threshold:.3f}.",
            photos=images,
            results=[self._build_pair_result()] if self.is_labelled else [],
            cautions=list(self._generate_warnings()),
            notes=self.excluded.format_notes() + self.candidate.skipped_steps,
            tables=tables,
        )

    def _describe_data(self) -> str:
        """Return sentences that state the sizes of the training and calibration sets."""
        training_set, held_out_set = self.candidate.training_set, self.candidate.held_out_set
        calibration = f"Calibrated on {len(held_out_set.faces):,} images of {held_out_set.identity_count:,}"
        if training_set is None:
            text = f"{calibration} identities."
        elif self.is_labelled:
            text = f"Trained on {len(training_set.faces):,} images of {training_set.identity_count:,} identities. "
            text += f"{calibration} others."
        else:
            text = f"Fitted to {len(training_set.faces):,} unlabelled images, "
            text += f"and calibrated on {len(held_out_set.faces):,} others."
        if self.model.readout.projection:
            text += " Every pair was scored by a projection that was fitted on neither of its identities."
        return text

    def _describe_trials(self) -> str:
        return f"True accepts among held-out identities, at {format_percent(self.operating_point.far)} false accepts"

    def _list_trial_rows(self) -> list[list[str]]:
        rows = []
        for trial in self.candidate.trials:
            outcome = "accepted" if trial.is_accepted else "no significant gain"
            rows.append([trial.step, format_percent(trial.rate_before), format_percent(trial.rate_after), outcome])
        return rows

    def _generate_warnings(self) -> Iterator[str]:
        dataset = self.candidate.held_out_set
        sharpnesses = [compute_sharpness(face) for face in dataset.faces]
        fraction = np.mean(self.model.compute_qualities(self.candidate.embeddings, sharpnesses) < MIN_PAIR_QUALITY)
        if fraction > MAX_POOR_FRACTION:
            yield f"{fraction:.0%} of the faces are so dark, blurred or small that a match of two is an error."
        if not self.is_labelled:
            yield (
                "With no labels, no error rate is confirmed. Calibration treats all held-out pairs as impostor pairs: "
                "genuine pairs raise the threshold, and the net may have been fitted on the same identities."
            )
            return
        point = self.operating_point
        if not point.confirmed:
            confirmed_fars = [other.far for other in self.model.operating_points if other.confirmed]
            lowest_far = format_percent(min(confirmed_fars)) if confirmed_fars else "none"
            yield (
                f"{dataset.identity_count:,} identities could not confirm a false-accept rate of "
                f"{format_percent(point.far)} (lowest confirmed rate: {lowest_far}). The threshold is extrapolated "
                "conservatively, so it rejects more genuine pairs than necessary. The requested rate needs at least "
                f"{np.ceil(np.sqrt(2.5 / point.far) + 1):,.0f} identities."
            )
        if duplicates := self.candidate.scores.find_duplicate_identities():
            names = np.unique(dataset.identity_names)
            listing = "; ".join(f"{names[a]} and {names[b]}" for a, b in duplicates[:MAX_LISTED_DUPLICATES])
            suffix = "; and more" if len(duplicates) > MAX_LISTED_DUPLICATES else ""
            yield f"These score like one identity: {listing}{suffix}. If they are one, merge their directories."
        if point.true_accepts is None:
            yield "No identity has two images, so the true-accept rate could not be measured."

    def _build_pair_result(self) -> Result:
        point = self.operating_point
        scores = self.candidate.scores
        metrics = [_build_metric("False-accept rate", point.false_accepts, "impostor pairs (two identities)")]
        if point.true_accepts:
            metrics.append(_build_metric("True-accept rate", point.true_accepts, "genuine pairs (one identity)"))
        rows, columns = (indices.astype(np.int32) for indices in np.triu_indices(len(scores.labels), 1))
        same = scores.labels[rows] == scores.labels[columns]
        pairs = {"first": rows, "second": columns, "same": same, "score": scores.matrix[rows, columns]}
        caption = "All pairs of the calibration images. Intervals predict the rates of equally many new identities."
        return Result("Held-out identities", metrics, **pairs, threshold=point.threshold, caption=caption)

    def _build_threshold_table(self) -> Table:
        rows = []
        for point in reversed(self.model.operating_points):
            if point.far in (*REPORTED_FARS, self.model.far):
                outcome = [str(point.false_accepts), str(point.true_accepts or ""), "yes" if point.confirmed else "no"]
                rows.append([format_percent(point.far), f"{point.threshold:.3f}", *outcome])
        return Table("Thresholds", ["Target rate", "Threshold", "False accepts", "True accepts", "Confirmed"], rows)


def _build_metric(name: str, rate: Rate, pair_class: str) -> Metric:
    return Metric(name, rate.value, (rate.low, rate.high), f"The fraction of {pair_class} that the threshold accepts.")
