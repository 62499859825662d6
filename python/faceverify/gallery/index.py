"""`TemplateIndex`: named templates in one matrix, for exact nearest-neighbour search."""

from collections.abc import Iterator

import numpy as np

from faceverify.verifier.templates import Template

SCORES_PER_BLOCK = 1 << 20  # bounds the temporary memory of a search


class TemplateIndex:
    """Templates of the model `model_id` by name. Setting and removing one take amortised constant time.

    The matrix has one row per name. Only a template with several images is also stored as an object.
    """

    def __init__(self, model_id: str) -> None:
        self.model_id = model_id
        self.names: list[str] = []  # by row
        self._rows: dict[str, int] = {}
        self._matrix = np.empty((0, 0), np.float32)  # its first len(self) rows are in use
        self._qualities: list[float] = []
        self._multi_image_templates: dict[str, Template] = {}

    @classmethod
    def from_arrays(
        cls, model_id: str, names: list[str], image_counts: np.ndarray, embeddings: np.ndarray, qualities: np.ndarray
    ) -> TemplateIndex:
        """Return the index of distinct `names` and the result of `to_arrays`. It may keep and modify `embeddings`."""
        index = cls(model_id)
        starts = image_counts.cumsum() - image_counts
        index.names = names
        index._rows = dict(zip(names, range(len(names)), strict=True))
        index._matrix = embeddings if len(embeddings) == len(names) else embeddings[starts]
        index._qualities = qualities[starts].tolist()
        for row in np.flatnonzero(image_counts > 1):
            images = slice(starts[row], starts[row] + image_counts[row])
            index[names[row]] = Template(embeddings[images].copy(), qualities[images].copy(), model_id)
        return index

    def to_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the image count of each of `names`, and the embeddings and qualities of all images in that order."""
        image_counts = np.fromiter(map(self.get_image_count, self.names), np.int64, len(self))
        starts = image_counts.cumsum() - image_counts
        embeddings = self.embeddings.repeat(image_counts, axis=0) if self._multi_image_templates else self.embeddings
        qualities = np.array(self._qualities, np.float32).repeat(image_counts)
        for name, template in self._multi_image_templates.items():
            images = slice(starts[self._rows[name]], starts[self._rows[name]] + template.image_count)
            embeddings[images] = template.embeddings
            qualities[images] = template.qualities
        return image_counts, embeddings, qualities

    @property
    def embeddings(self) -> np.ndarray:
        """`Template.embedding` of each of `names`."""
        return self._matrix[: len(self)]

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __contains__(self, name: str) -> bool:
        return name in self._rows

    def __getitem__(self, name: str) -> Template:
        row = self._rows[name]
        if name in self._multi_image_templates:
            return self._multi_image_templates[name]
        return Template(self._matrix[[row]], np.array([self._qualities[row]], np.float32), self.model_id)

    def __setitem__(self, name: str, template: Template) -> None:
        template.check_model(self.model_id)
        row = self._rows.get(name, len(self))
        if row == len(self._matrix):
            matrix = np.empty((2 * row + 1, template.embeddings.shape[1]), np.float32)
            if row:
                matrix[:row] = self._matrix
            self._matrix = matrix
        self._matrix[row] = template.embedding
        if name in self._rows:
            self._qualities[row] = template.quality
        else:
            self._qualities.append(template.quality)
            self.names.append(name)
            self._rows[name] = row
        if template.image_count > 1:
            self._multi_image_templates[name] = template
        else:
            self._multi_image_templates.pop(name, None)

    def __delitem__(self, name: str) -> None:
        """Remove `name`, by moving the last row into its row."""
        row, last_row = self._rows[name], len(self) - 1
        self.names[row] = self.names[last_row]
        self._rows[self.names[row]] = row
        self._qualities[row] = self._qualities[last_row]
        self._matrix[row] = self._matrix[last_row]
        self._matrix[last_row] = 0
        del self._rows[name], self.names[last_row], self._qualities[last_row]
        self._multi_image_templates.pop(name, None)

    def get_image_count(self, name: str) -> int:
        """Return the number of images of `name`, or 0 if it is absent."""
        template = self._multi_image_templates.get(name)
        return template.image_count if template else int(name in self._rows)

    def add_images(self, name: str, template: Template) -> None:
        """Append the new images of `template` to those of `name`, which may be absent."""
        self[name] = self[name].merge_images(template) if name in self else template

    def find_nearest(self, probes: np.ndarray) -> tuple[list[str], np.ndarray]:
        """Return the name with the highest score, and that score, for each row of `probes`. Requires len(self) > 0."""
        best_rows = np.zeros(len(probes), np.intp)
        best_scores = np.full(len(probes), -np.inf, np.float32)
        block_size = max(256, SCORES_PER_BLOCK // len(probes))
        for start in range(0, len(self), block_size):
            scores = probes @ self.embeddings[start : start + block_size].T
            block_scores = scores.max(axis=1)
            best_rows = np.where(block_scores > best_scores, start + scores.argmax(axis=1), best_rows)
            best_scores = np.maximum(best_scores, block_scores)
        return [self.names[row] for row in best_rows], best_scores.clip(-1, 1)
