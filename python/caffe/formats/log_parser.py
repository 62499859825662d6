"""The parser of the solver's log lines, as this engine and BVLC Caffe write them."""

import re
from collections import Counter
from typing import NamedTuple

TOTAL_LOSS, LEARNING_RATE = "loss", "lr"  # the tags of the solver's own values
TRAIN, TEST = "train", "test"  # tag prefixes; test net 1 has "test1", and so on
MAX_LINE_LENGTH = 4096  # the rest of a line is ignored

_NUMBER = r"([-+]?(?:1\.#[A-Z]+|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf))"
_ITERATION = re.compile(
    rf"Iteration (\d{{1,18}})\b.{{0,200}}?(?:\b(loss|lr) = {_NUMBER}|Testing net \(#(\d{{1,9}})\))", re.ASCII
)
_OUTPUT = re.compile(rf"(Train|Test) net output #\d+: (.{{1,500}}?) = {_NUMBER}( \(\* )?", re.ASCII)
_TEST_LOSS = re.compile(rf"Test loss: {_NUMBER}", re.ASCII)


class Measurement(NamedTuple):
    """One logged value.

    `tag` is TOTAL_LOSS, LEARNING_RATE, or a net's prefix and an output's name, such as "test/accuracy". The second and
    later values of a vector output end in their index, as in "test/per_class[1]". `is_loss` marks an output with a
    loss weight.
    """

    iteration: int
    tag: str
    value: float
    is_loss: bool = False


class LogParser:
    """A parser of consecutive log lines. `iteration` is the last iteration that was displayed or tested."""

    def __init__(self) -> None:
        self.iteration: int | None = None
        self._test_prefix = TEST
        self._value_counts = Counter[str]()  # by tag, since the last "Iteration" line

    def parse_line(self, line: str) -> Measurement | None:
        """Return the value in `line`, the next line of the log, or None if it has none."""
        line = line[:MAX_LINE_LENGTH]
        if match := _ITERATION.search(line):
            self.iteration = int(match[1])
            self._value_counts.clear()
            if match[2]:
                return Measurement(self.iteration, match[2], _parse_number(match[3]))
            self._test_prefix = f"{TEST}{int(match[4]) or ''}"
        elif self.iteration is None:  # the log starts after the line that its outputs belong to
            return None
        elif match := _OUTPUT.search(line):
            tag = f"{TRAIN if match[1] == 'Train' else self._test_prefix}/{match[2]}"
            index = self._value_counts[tag]
            self._value_counts[tag] += 1
            return Measurement(
                self.iteration, f"{tag}[{index}]" if index else tag, _parse_number(match[3]), bool(match[4])
            )
        elif match := _TEST_LOSS.search(line):
            return Measurement(self.iteration, f"{self._test_prefix}/total {TOTAL_LOSS}", _parse_number(match[1]))
        return None


def _parse_number(text: str) -> float:
    """Return the value of `text`. Visual C++ 2013 prints infinity as 1.#INF, and NaN as 1.#QNAN or 1.#IND."""
    return float(re.sub(r"1\.#\w+", "nan", text.replace("1.#INF", "inf")))
