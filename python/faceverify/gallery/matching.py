"""The decision rule of open-set identification."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from faceverify.gallery.index import TemplateIndex
from faceverify.verifier import Verifier
from faceverify.verifier.templates import Template


class Match(NamedTuple):
    """The nearest template of a probe. `pair_far` is the false-accept rate of one comparison at `threshold`."""

    name: str
    score: float
    threshold: float
    pair_far: float

    @property
    def is_accepted(self) -> bool:
        return self.score >= self.threshold


def match_probes(index: TemplateIndex, probes: Sequence[Template], verifier: Verifier, far: float) -> list[Match]:
    """Return the nearest template in the non-empty `index` for each of `probes`.

    Every template gets an equal part of `far`, so by the union bound a stranger is accepted with a probability of at
    most `far`, however the scores are correlated. Only the nearest template can be accepted: if it fails its own
    threshold, which depends on its quality, a more distant one is unlikely to be correct.
    """
    if not probes:
        return []
    names, scores = index.find_nearest(np.stack([probe.embedding for probe in probes]))
    templates = {name: index[name] for name in set(names)}
    pairs = [(probe, templates[name]) for probe, name in zip(probes, names, strict=True)]
    pair_fars = far / len(index) / np.array([a.comparison_count * b.comparison_count for a, b in pairs])
    probe_qualities, template_qualities = np.array([(a.quality, b.quality) for a, b in pairs]).T
    thresholds = np.asarray(verifier.get_threshold(pair_fars, probe_qualities, template_qualities))
    return list(map(Match, names, scores.tolist(), thresholds.tolist(), pair_fars.tolist()))
