"""Tables I and II of the Siamese paper and the paired comparisons, from stored results only."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from caffe.system.atomic_write import atomic_files
from faceverify.experiments.config import CELEBA_SUBSETS, SIAMESE_VARIANTS, format_seed_count
from faceverify.experiments.published import SIAMESE_CITATION, SIAMESE_TABLE_I_EER, SIAMESE_TABLE_II, PublishedResult
from faceverify.experiments.siamese.results import Result, Results, load_replicates, load_results
from faceverify.experiments.siamese.scoring import MAX_PURITY_FACES
from faceverify.experiments.verdicts import compute_difference
from faceverify.models import cluster_net
from faceverify.models.siamese_config import BATCH_SIZE, LARGE_CROP_SIZE
from faceverify.report.text_tables import Cell, Estimate, Markup, TextTable, list_table_files, write_tables

logger = logging.getLogger(__name__)

PAGE_FILE = "tables.md"
TABLE_STEMS = ("eer", *(f"table1-{subset}" for subset in CELEBA_SUBSETS), "rounds", "comparisons", "table2")
REPORT_FILES = (*list_table_files(TABLE_STEMS), PAGE_FILE)
COMPARISONS = (  # (description, candidate variant, reference variant)
    ("Mined pairs vs. the supervised baseline", "k10", "baseline"),
    ("Mined vs. true pairs", "k10", "true_pairs"),
    ("Mined pairs vs. their initial embeddings", "k10", "autoencoder"),
    ("k = 10 vs. the smallest k", "k10", "k2"),
    ("k = 10 vs. the largest k", "k10", "k15"),
    ("True pairs vs. the supervised baseline", "true_pairs", "baseline"),
    ("True positives: negatives from Y vs. random negatives", "true_split", "true_pairs"),
    ("Mined positives: random negatives vs. negatives from Y", "random_negatives", "k10"),
    ("Whitened vs. unwhitened HOG", "gradients_whitened", "gradients"),
    ("Whitened HOG: mined vs. random pairs", "gradients_whitened", "gradients_random"),
    ("Whitened DINOv2: mined vs. random pairs", "dinov2_whitened", "dinov2_random"),
    ("Cluster net with HOG: mined vs. random pairs", "clusters", "clusters_random"),
    ("Cluster net with HOG vs. whitened HOG", "clusters", "gradients_whitened"),
    ("Cluster net with HOG and DINOv2: mined vs. random pairs", "clusters_dinov2", "clusters_dinov2_random"),
    ("Cluster net with HOG and DINOv2 vs. whitened DINOv2", "clusters_dinov2", "dinov2_whitened"),
)
TEST_SET_KEYS = ("held_out_celeba", "LFW")
EER_VERDICTS = {1: "worse", -1: "better", 0: "no significant difference"}
TABLE_II_VARIANTS = ("baseline", "k10", "gradients_whitened", "dinov2_whitened", "clusters", "clusters_dinov2")
LEGEND = f"""Values are percentages on all LFW pairs, with 95% confidence intervals over the folds.

- **Held out** is the EER on the CelebA identities that were used for model selection.
- **Purity** is the fraction of positives that are genuine pairs. For a cosine or whitened variant, the positives are
  its own mutual nearest neighbours (in a sample of the identities, if there are over {MAX_PURITY_FACES:,} faces).
  For a cluster net, they are the pairs within its last clusters.
- **Pair loss** is a Siamese net's cross-entropy on its validation pairs. Chance is 0.69.
- **Prefers X** is how often a training anchor scores higher with an impostor from X than from Y. 50 means no shortcut.
- **Pixels** is the input size. The scale's size applies only to trained nets. HOG and DINOv2 use
  {LARGE_CROP_SIZE}-pixel crops, also for mining. HOG covers the crop's centre, averaged with its mirror image.
- **Iterations** is marked "ended" if a net stopped early or completed its epochs; the others reached the scale's limit.
  The paper's learning rate decays per epoch, so at equal iterations a net with fewer pairs has a lower rate.
- **CPU s** is the training or fitting time only."""
ROUND_LEGEND = """Each round mines clusters from the previous round's embeddings, and trains the net further on them.
**Coverage** is the fraction of faces in a cluster. The last four columns are EERs, with and without the whitened
features."""
ONE_SEED_NOTE = """Intervals are over the folds. **Every verdict is based on one seed** and one sample of training
faces, so another seed may differ by more than the interval."""
POOLED_SEEDS_NOTE = """The comparisons pool the sibling `-seedN` directories that have the same data and settings,
with intervals over folds and seeds. The other tables show seed 0. All seeds use the same sample of training faces."""
UNEQUAL_NOTE = """**unequal** marks variants that also differ in their training limit. Such a verdict
compares the two runs, and does not rank the methods."""
BVLC_NOTE = "The nets were trained on BVLC Caffe, which has no early stopping, so their final weights are scored."


def write_page(directory: Path) -> None:
    """Write tables.md, and its tables as CSV and LaTeX, from the results in `directory`."""
    results, replicates = load_results(directory), load_replicates(directory)
    tables = _build_tables(results, replicates)
    with atomic_files(directory, REPORT_FILES) as staging_directory:
        write_tables(tables, staging_directory)
        (staging_directory / PAGE_FILE).write_text(
            _format_sections(results, tables, bool(replicates)), encoding="utf-8"
        )
    logger.info(f"Siamese tables: {directory / PAGE_FILE}")


def format_page(directory: Path) -> str:
    results, replicates = load_results(directory), load_replicates(directory)
    return _format_sections(results, _build_tables(results, replicates), bool(replicates))


def _build_tables(results: Results, replicates: Sequence[Results]) -> dict[str, TextTable]:
    """Return the tables of `results` by their item of TABLE_STEMS. The comparisons pool `replicates`."""
    round_table = _build_round_table(results)
    return {
        **({"rounds": round_table} if round_table.rows else {}),
        "eer": _build_eer_table(results),
        **{f"table1-{subset}": _build_table_one(variant_results) for subset, variant_results in results.items()},
        "comparisons": _build_comparison_table(results, replicates),
        "table2": _build_table_two(results),
    }


def _format_sections(results: Results, tables: dict[str, TextTable], has_replicates: bool) -> str:
    texts = {stem: table.format_markdown() for stem, table in tables.items()}
    sections = ["# The Siamese paper's tables", _format_provenance(results), "## EER on LFW", texts["eer"]]
    sections += ["## Table I", LEGEND]
    for subset, variant_results in results.items():
        result = next(iter(variant_results.values()))
        size = f"{result.training_face_count:,} faces of {result.record['data']['people']:,} identities"
        sections += [f"### {subset.title()}", f"{CELEBA_SUBSETS[subset]}: {size}.", texts[f"table1-{subset}"]]
    if "rounds" in texts:
        sections += ["## Rounds of the cluster nets", ROUND_LEGEND, texts["rounds"]]
    sections += [
        "## Paired comparisons",
        "The first variant's EER minus the second's, in percentage points, with a paired 95% confidence interval.",
        POOLED_SEEDS_NOTE if has_replicates else ONE_SEED_NOTE,
        UNEQUAL_NOTE,
        texts["comparisons"],
        "## Table II",
        f"Published values are from Table II of {SIAMESE_CITATION}; numbers in brackets are its references. "
        "Our variants differ in training length and input size, as Table I shows.",
        texts["table2"],
    ]
    return "\n\n".join(sections) + "\n"


def summarize_eer(result: Result) -> Estimate:
    """Return the LFW EER of `result` with its 95% interval."""
    return Estimate.from_interval(result.record["LFW"]["eer"], result.record["LFW"]["eer_ci95"], number_format=".1f")


def _build_eer_table(results: Results) -> TextTable:
    """Return a table of the LFW EER in `results` by variant and training set, in percent, with published values."""
    rows = [
        _format_variant_cells(name)
        + [_format_percent(subset[name].record["LFW"]["eer"]) if name in subset else "" for subset in results.values()]
        for name in SIAMESE_VARIANTS
        if any(name in subset for subset in results.values())
    ]
    return TextTable(["Variant", "Paper's EER", *map(str.title, results)], rows)


def _build_comparison_table(results: Results, replicates: Sequence[Results]) -> TextTable:
    """Return a table of COMPARISONS, pooled over `results` and the `replicates` with an equal `pooling_key`."""

    def build_cell(subset: str, *names: str) -> Cell:
        if not results[subset].keys() >= set(names):
            return "not run"
        pair = {name: results[subset][name] for name in names}
        seeds = [seed[subset] for seed in (results, *replicates) if seed.get(subset, {}).keys() >= pair.keys()]
        seeds = [seed for seed in seeds if all(seed[name].pooling_key == pair[name].pooling_key for name in names)]
        candidate, reference = ([seed[name].scores for seed in seeds] for name in names)
        difference = compute_difference(candidate, reference, "eer")
        text = EER_VERDICTS[difference.significant_sign]
        if replicates:
            text += f", {format_seed_count(len(seeds))}"
        if confounders := _list_confounders(pair):
            text += f" (unequal: {', '.join(confounders)})"
        estimate = difference.to_estimate(1)
        return Estimate(Markup(f"{estimate.text}: {text}"), {**estimate.values, "verdict": text.replace("`", "")})

    rows: list[list[Cell]] = [
        [description, Markup("`{}` - `{}`".format(*names)), *(build_cell(subset, *names) for subset in results)]
        for description, *names in COMPARISONS
        if any(variant_results.keys() >= set(names) for variant_results in results.values())
    ]
    return TextTable(["Comparison", "Variants", *map(str.title, results)], rows)


def _list_confounders(pair: dict[str, Result]) -> list[str]:
    confounders = []
    if all(SIAMESE_VARIANTS[name].net for name in pair):
        limits = {name: run.record["stopped_at"] for name, run in pair.items() if run.has_reached_iteration_limit}
        if len(limits) == 1:
            confounders.append("only `{}` reached the limit".format(*limits))
        elif len(set(limits.values())) == 2:
            confounders.append("{:,} vs. {:,} iterations".format(*limits.values()))
    return confounders


def _format_provenance(results: Results) -> str:
    scale_lines, command_lines = [], []
    for record in (result.record for variant_results in results.values() for result in variant_results.values()):
        settings = record["settings"]
        scale_lines.append(f"Scale **{settings['scale']}**, seed {settings['seed']}. {record['summary']}")
        if settings.get("backend") == "bvlc":
            scale_lines.append(BVLC_NOTE)
        commit = record["commit"] or "unknown"
        command_lines.append(f"- `{record['command']}`, at commit {commit}, on {record['hardware']}")
    return "\n".join(dict.fromkeys([*scale_lines, "", *command_lines]))


def _format_variant_cells(name: str) -> list[str]:
    """Return the title of variant `name`, and its EER in the paper."""
    variant = SIAMESE_VARIANTS[name]
    title = f"{variant.title} (supervised)" if variant.is_supervised else variant.title
    return [title, f"{SIAMESE_TABLE_I_EER[name]:.2f}" if name in SIAMESE_TABLE_I_EER else ""]


def _build_table_one(variant_results: dict[str, Result]) -> TextTable:
    rows = []
    for name, result in variant_results.items():
        record = result.record
        max_purity = record.get("purity_cap") or 1
        purity = _format_percent(record.get("positives", {}).get("purity"))
        pair_loss = record["held_out_loss"] if "preference_for_x" in record else None
        cpu_seconds = record.get("training_cpu_seconds")
        iterations: Cell = ""
        epochs = ""
        if SIAMESE_VARIANTS[name].net:
            status = "" if result.has_reached_iteration_limit else "ended"
            iterations = Estimate(
                f"{record['stopped_at']:,}, {status}".removesuffix(", "), {"": record["stopped_at"], "status": status}
            )
            batch_size = cluster_net.BATCH_SIZE if "rounds" in record else BATCH_SIZE
            epochs = f"{record['stopped_at'] * batch_size / record['train']:.0f}"
        cells: dict[str, Cell] = {
            "EER": summarize_eer(result),
            "Accuracy": _format_percent(record["LFW"]["accuracy"]),
            "Held out": _format_percent(record["held_out_celeba"]["eer"]),
            "Purity": f"{purity} (maximum {max_purity:.0%})" if max_purity < 1 else purity,
            "Pair loss": "" if pair_loss is None else f"{pair_loss:.2f}",
            "Prefers X": _format_percent(record.get("preference_for_x")),
            "Pixels": str(_get_input_size(result)),
            "Iterations": iterations,
            "Epochs": epochs,
            "CPU s": "" if cpu_seconds is None else Estimate(f"{cpu_seconds:,}", {"": cpu_seconds}),
        }
        rows.append([*_format_variant_cells(name), *cells.values()])
    return TextTable(["Variant", "Paper's EER", *cells], rows)


def _build_round_table(results: Results) -> TextTable:
    rows: list[list[Cell]] = [
        [
            SIAMESE_VARIANTS[name].title,
            number,
            summary["clusters"],
            *(_format_percent(summary[key]) for key in ("coverage", "purity")),
            *(_format_percent(summary[key][test]) for key in ("combined", "net") for test in TEST_SET_KEYS),
        ]
        for variant_results in results.values()
        for name, result in variant_results.items()
        for number, summary in enumerate(result.record.get("rounds", []), 1)
    ]
    header = ["Variant", "Round", "Clusters", "Coverage", "Purity", "Held out", "LFW", "Net: held out", "Net: LFW"]
    return TextTable(header, rows)


def _build_table_two(results: Results) -> TextTable:
    entries = list(SIAMESE_TABLE_II)
    for subset, name in itertools.product(results, TABLE_II_VARIANTS):
        if result := results[subset].get(name):
            variant = SIAMESE_VARIANTS[name]
            images = f"{result.training_face_count:,}" + (", and DINOv2's own" if variant.requires_dinov2 else "")
            entry = PublishedResult(f"**{variant.title}**, on {subset.title()}", f"`{subset}_{name}.json`", images)
            accuracy = 100 * result.record["LFW"]["accuracy"]
            entries.append(replace(entry, accuracy=accuracy, is_supervised=variant.is_supervised))
    rows = [
        [
            Markup(row.method),
            row.training_images,
            "yes" if row.is_supervised else "no",
            f"{row.accuracy:.2f}",
            Markup(row.source),
        ]
        for row in entries
    ]
    return TextTable(["Method", "Training images", "Labels", "Accuracy on LFW", "Source"], rows)


def _get_input_size(result: Result) -> int:
    uses_large_crops = "stopped_at" not in result.record or "rounds" in result.record
    return LARGE_CROP_SIZE if uses_large_crops else result.record["settings"]["shape"]["input_size"]


def _format_percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{100 * fraction:.1f}"
