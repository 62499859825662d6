"""Regenerate the table of layer types in docs/caffe/layers.md from the layer registry."""

import re
from collections import defaultdict
from pathlib import Path

from caffe.layer_types.base import LAYER_TYPES
from caffe.layer_types.validation import format_count_range

PAGE_PATH = Path(__file__).parents[1] / "docs" / "caffe" / "layers.md"


def update_table(page: str) -> str:
    """Return the Markdown text `page` with its table of types regenerated."""
    names_by_counts = defaultdict(list)
    for name, layer_type in sorted(LAYER_TYPES.items()):
        names_by_counts[layer_type.bottom_count_range, layer_type.top_count_range].append(name)
    table = "| Bottoms | Tops | Types |\n|---|---|---|\n"
    for (bottoms, tops), names in sorted(names_by_counts.items()):
        table += f"| {format_count_range(bottoms)} | {format_count_range(tops)} | {', '.join(names)} |\n"
    return re.sub(r"(?m)^\| Bottoms \|.*\n(?:\|.*\n)*", table, page)


if __name__ == "__main__":
    PAGE_PATH.write_text(update_table(PAGE_PATH.read_text("utf-8")), "utf-8")
