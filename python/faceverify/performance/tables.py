"""Markdown tables of results, and the generated blocks of a page that contain them.

A block is the text between a line `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import re
from collections import defaultdict
from collections.abc import Mapping

from faceverify.performance import suite
from faceverify.performance.results import Result, Results
from faceverify.performance.suite import CASES, FAILED, NOT_MEASURED, OURS, Entries
from faceverify.report.text_tables import format_markdown_table

MAX_ENTRY_COLUMNS = 5
_BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_FRACTION_METRIC = re.compile(r"\b(FAR|TAR|EER|AUC|accuracy|rate)( interval)?$")  # formatted as percentages
_OUR_ENTRIES = suite.OURS_FLOAT32, OURS, suite.OURS_INT8
# A compact table omits these from a comparison of implementations.
_DETAIL_METRICS = {suite.WALL_TIME, suite.CPU_TIME, "iterations", "first loss", "to the first loss, s", "images"}


def list_block_names(text: str) -> list[str]:
    return [match[2] for match in _BLOCK.finditer(text)]


def fill_blocks(text: str, blocks: Mapping[str, str]) -> str:
    """Return `text` with the content of the named `blocks` replaced. Its other blocks are unchanged."""

    def fill_block(match: re.Match[str]) -> str:
        return f"{match[1]}{blocks[match[2]]}\n{match[3]}" if match[2] in blocks else match[0]

    return _BLOCK.sub(fill_block, text)


def build_blocks(results: Results) -> dict[str, str]:
    """Return a dict from block name to Markdown text, with one compact table per case of `results`.

    The cases of `faceverify benchmark` share the block `provenance`. Any other table ends with its own provenance.
    """
    blocks = {}
    if suite_results := {name: results[name] for name in CASES if name in results}:
        blocks = {name: format_result(results.get(name), is_compact=True) for name in CASES}
        blocks["provenance"] = format_provenance(suite_results)
    for name in results.keys() - CASES.keys():
        blocks[name] = f"{format_result(results[name])}\n\n{format_provenance({name: results[name]})}"
    return blocks


def format_provenance(results: Results) -> str:
    """Return the hardware, PyTorch version and commit of the measured `results`, once per distinct combination."""
    names_by_provenance = defaultdict(list)
    for name, result in results.items():
        if "entries" in result:
            versions = result.get("versions", {})
            torch_version = f", torch {versions['torch']}" if "torch" in versions else ""
            provenance = f"{result['hardware']}{torch_version}, commit {result['commit'] or 'unknown'}"
            names_by_provenance[provenance].append(f"`{name}`")
    if len(names_by_provenance) == 1:
        return f"Measured on {next(iter(names_by_provenance))}."
    return "\n".join(f"- {', '.join(names)}: {provenance}." for provenance, names in names_by_provenance.items())


def format_result(result: Result | None, is_compact: bool = False) -> str:
    """Return a Markdown table of the measured entries of `result`, then a list of the skipped and failed entries.

    If `is_compact` is true, a comparison of implementations omits _DETAIL_METRICS.
    """
    if result is None:
        return "Not measured."
    if "entries" not in result:
        return _format_reason(result)
    entries: Entries = result["entries"]
    measured = {name: metrics for name, metrics in entries.items() if not metrics.keys() & {FAILED, NOT_MEASURED}}
    reasons = "\n".join(f"- {name}: {_format_reason(entries[name])}" for name in entries if name not in measured)
    return f"{_format_table(measured, is_compact) if measured else ''}\n\n{reasons}".strip()


def _format_reason(result_or_entry: Mapping[str, str]) -> str:
    status = FAILED if FAILED in result_or_entry else NOT_MEASURED
    return f"{status.capitalize()}: {_format_value(result_or_entry[status])}."


def _format_table(entries: Entries, is_compact: bool) -> str:
    """Return a Markdown table with one column per item of `entries`, or one row if they exceed MAX_ENTRY_COLUMNS.

    If `is_compact` is true, a comparison of implementations omits _DETAIL_METRICS.
    """
    largest_first = sorted(entries.values(), key=len, reverse=True)
    metric_names = list(dict.fromkeys(metric for metrics in largest_first for metric in metrics))
    if is_compact and entries.keys() & _OUR_ENTRIES:
        metric_names = [metric for metric in metric_names if metric not in _DETAIL_METRICS]
    grid = [["", *metric_names]]
    for name, metrics in entries.items():
        cells = [_format_value(metrics.get(key), key) + _format_speedups(entries, name, key) for key in metric_names]
        grid.append([name, *cells])
    header, *rows = grid if len(entries) > MAX_ENTRY_COLUMNS else zip(*grid, strict=True)
    return format_markdown_table(header, rows)


def _format_speedups(entries: Entries, name: str, metric: str) -> str:
    """Return a cell suffix, such as " (2.5x)", with this project's speedups over the entry `name` of `entries`.

    There is one speedup per measured precision. The result is "" unless `metric` is a rate or a duration.
    """
    is_rate = metric in (suite.IMAGE_RATE, suite.CROP_RATE, suite.FLOP_RATE)
    is_duration = metric == suite.FIT_TIME or metric.endswith(suite.LATENCY_SUFFIX)
    ours = [entries[our_name] for our_name in _OUR_ENTRIES if metric in entries.get(our_name, ())]
    if name.startswith(OURS) or not (ours and metric in entries[name] and (is_rate or is_duration)):
        return ""
    speedups = []
    for metrics in ours:
        ratio = metrics[metric] / entries[name][metric]
        label = f"{metrics[suite.PRECISION]} " if len(ours) > 1 else ""
        speedups.append(f"{label}{_format_value(ratio if is_rate else 1 / ratio)}x")
    return f" ({', '.join(speedups)})"


def _format_value(cell_value: object, metric: str = "") -> str:
    match cell_value:
        case bool():
            return "yes" if cell_value else "no"
        case str():
            return re.sub(r"([|<\\*])", r"\\\1", cell_value)
        case list():
            separator = " to " if cell_value and not isinstance(cell_value[0], str) else ", "
            return separator.join(_format_value(item, metric) for item in cell_value) or "none"
        case int() | float() if _FRACTION_METRIC.search(metric):
            return f"{cell_value:.2%}"
        case int() | float() if isinstance(cell_value, int) or abs(cell_value) >= 100:
            return f"{cell_value:,.0f}"
        case float() if "cosine" in metric or "correlation" in metric:
            return f"{cell_value:.5f}"
        case float():
            return f"{cell_value:.2f}" if "%" in metric else f"{cell_value:.3g}"
    return ""
