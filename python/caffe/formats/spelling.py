"""Recognition of typos in the names that Caffe defines: layer types, fields and enumerated values.

Forks define many similar names, such as Flip beside Clip and CReLU beside ReLU, so similarity is not enough.
"""

import re
from collections.abc import Iterable

MAX_SHORT_LENGTH = 4  # a substituted letter makes a name this short another word
_ACRONYM = re.compile(r"[A-Z]{2,3}|\w*LU")  # such as BN, LRN and PReLU


def format_typo_hint(name: str, known_names: Iterable[str]) -> str:
    """Return a "Did you mean" sentence if `name` is a typo of one of `known_names`, and otherwise ""."""
    distances = {known_name: _measure_typo(name, known_name) for known_name in known_names}
    candidates = [(distance, known_name) for known_name, distance in distances.items() if distance is not None]
    return f' Did you mean "{min(candidates)[1]}"?' if candidates else ""


def _measure_typo(name: str, known_name: str) -> int | None:
    """Return the edit distance between the names, ignoring case and underscores, or None if it is not a typo."""
    typed, known = (text.lower().replace("_", "") for text in (name, known_name))
    if typed == known:
        return 0
    if typed.endswith("param") and known.endswith("param"):
        typed, known = typed.removesuffix("param"), known.removesuffix("param")
    max_distance = 1 if len(known) <= MAX_SHORT_LENGTH else 2
    if abs(len(typed) - len(known)) > max_distance or _is_variant(name, known_name):
        return None
    if _ACRONYM.fullmatch(known_name) and sorted(typed) != sorted(known):  # another acronym, such as LN or RReLU
        return None
    has_same_start = typed[:1] == known[:1] or typed[1::-1] == known[:2]
    has_added_suffix = typed.startswith(known) and typed[len(known) :] not in ("s", known[-1:])
    if not has_same_start or has_added_suffix:
        return None
    distance = _compute_edit_distance(typed, known)
    return distance if distance <= max_distance else None


def _is_variant(name: str, known_name: str) -> bool:
    """Return whether the names differ in their digits or their one-letter suffix, as ReLU6 and kernel_d do."""
    markers, known_markers = (re.findall(r"[0-9]|_[a-z]$", text) for text in (name, known_name))
    return markers != known_markers


def _compute_edit_distance(first: str, second: str) -> int:
    """Return the number of insertions, deletions and adjacent transpositions that turn `first` into `second`."""
    table = [[row + column for column in range(len(second) + 1)] for row in range(len(first) + 1)]
    for row in range(1, len(first) + 1):
        for column in range(1, len(second) + 1):
            costs = [table[row - 1][column] + 1, table[row][column - 1] + 1]
            if first[row - 1] == second[column - 1]:
                costs.append(table[row - 1][column - 1])
            if row > 1 and column > 1 and first[row - 2 : row] == second[column - 2 : column][::-1]:
                costs.append(table[row - 2][column - 2] + 1)
            table[row][column] = min(costs)
    return table[-1][-1]
