"""The CB-VGG paper's tables and the verdicts on its claims, and the Markdown page that shows them."""

from collections.abc import Sequence
from typing import Any

from faceverify.datasets.identities.training_identities import describe_overlap
from faceverify.evaluation.scores import Scores
from faceverify.experiments.cbvgg.claims import INCONCLUSIVE, Verdict
from faceverify.experiments.cbvgg.evaluation import METHOD_TITLES, METHODS, PAPER_METHODS
from faceverify.experiments.cbvgg.figures import ALPHA_FILE, ROC_FILE, TRAINING_FILE
from faceverify.experiments.cbvgg.results import RUN_FILE, Results
from faceverify.experiments.config import format_seed_count, get_net_title
from faceverify.experiments.published import BENCHMARK_RESULTS
from faceverify.experiments.verdicts import stack_fold_metrics
from faceverify.report.evaluation_summary import METRIC_TITLES, SHORT_BENCHMARK_TITLES
from faceverify.report.text_tables import Cell, Estimate, Markup, TextTable

TABLE_STEMS = ("verdicts", "accuracy", "published", "ablation", "alpha")


def build_tables(results: Results, verdicts: list[Verdict]) -> dict[str, TextTable]:
    """Return the tables that apply to `results` and its `verdicts`, by their item of TABLE_STEMS."""
    tables = {
        "verdicts": build_verdict_table(verdicts),
        "accuracy": build_accuracy_table(results),
        "published": _build_published_table(results),
    }
    if results.curves:
        tables["ablation"] = _build_ablation_table(results)
    if sweep := results.alpha_sweep:
        cells = {
            title: [summarize_metric(scores, name) for scores in sweep.values()]
            for name, title in METRIC_TITLES.items()
        }
        tables["alpha"] = TextTable(["Alpha", *map(str, sweep)], [[title, *cells[title]] for title in cells])
    return tables


def format_page(results: Results, verdicts: list[Verdict]) -> str:
    first_benchmark = SHORT_BENCHMARK_TITLES[results.benchmarks[0]]
    tables = {stem: table.format_markdown() for stem, table in build_tables(results, verdicts).items()}
    sections = [
        f"# CB-VGG's experiments: {results.run['label']}",
        f"`faceverify reproduce` generated this page from the scores in this directory. [{RUN_FILE}]({RUN_FILE}) has "
        "every step's command, commit and hardware.\nEvery score is a cosine after PCA to 300 dimensions. Values are "
        "percentages; ± is the standard deviation over folds.",
        _describe_setup(results),
        "## Verdicts",
        tables["verdicts"],
        "## Accuracy by net and features (Tables 1, 3 and 5)",
        tables["accuracy"],
        "## Comparison with published methods (Tables 2, 4 and 6)",
        tables["published"],
        "## ROC curves (Fig. 2)",
        f"![ROC curves]({ROC_FILE})",
    ]
    if results.curves:
        sections += [f"## Training-set size and crops, on {first_benchmark} (Table 7)", tables["ablation"]]
    if results.alpha_sweep:
        sections += [f"## The weight of fc6, on {first_benchmark} (Fig. 3)", f"![Accuracy against alpha]({ALPHA_FILE})"]
        sections += [tables["alpha"]]
    if results.curves:
        sections += ["## Training curves", f"![Loss and accuracy in training]({TRAINING_FILE})"]
    return "\n\n".join(sections) + "\n"


def build_verdict_table(verdicts: list[Verdict]) -> TextTable:
    """Return a table of `verdicts`, with explanatory notes."""
    has_multiple_seeds = len(verdicts[0].accuracy.by_seed) > 1
    rows = []
    for verdict in verdicts:
        outcome = verdict.verdict if verdict.verdict == INCONCLUSIVE else f"**{verdict.verdict}**"
        cells: dict[str, Cell] = {
            "Claim": verdict.claim,
            "Difference": verdict.comparison,
            "Benchmark": SHORT_BENCHMARK_TITLES[verdict.benchmark],
            "Accuracy": verdict.accuracy.to_estimate(2),
            "By seed": Estimate(
                ", ".join(f"{100 * value:+z.2f}" for value in verdict.accuracy.by_seed),
                {str(seed): 100 * value for seed, value in enumerate(verdict.accuracy.by_seed)},
            ),
            "EER": verdict.eer.to_estimate(2),
            "Verdict": Markup(f"{outcome} †" if verdict.training_noise_unknown else outcome),
        }
        if not has_multiple_seeds:
            del cells["By seed"]
        rows.append(list(cells.values()))
    sampled_units = "folds and seeds" if has_multiple_seeds else "folds"
    notes = [
        f"Differences are in percentage points, with paired 95% confidence intervals over {sampled_units}.",
        "Verdicts follow accuracy; a lower EER is better. Only the alpha sweep is corrected for multiple comparisons.",
        "LMNN and its threshold split the other folds between them; the plain cosine's threshold uses all of them.",
    ]
    if any(verdict.training_noise_unknown for verdict in verdicts):
        notes.append("\n† Each net was trained once, so this compares these two nets; another seed may differ by more.")
    return TextTable(list(cells), rows, notes)


def build_accuracy_table(results: Results) -> TextTable:
    """Return the paper's Tables 1, 3 and 5 for `results`: accuracy by net, features and benchmark."""
    rows: list[list[Cell]] = [
        [
            get_net_title(net),
            METHOD_TITLES[method],
            *(summarize_metric(results.scores[net, method, name]) for name in results.benchmarks),
        ]
        for net, method in results.compared_methods
    ]
    return TextTable(["Net", "Features", *(SHORT_BENCHMARK_TITLES[name] for name in results.benchmarks)], rows)


def _build_published_table(results: Results) -> TextTable:
    """Return the paper's Tables 2, 4 and 6: the main net of `results` with LMNN, and cited published results."""
    net = results.main_net
    net_record = results.run["nets"][net]
    method = next(name for name in net_record["methods"] if METHODS[name].lmnn)
    title = Markup(f"**{get_net_title(net)}, {METHOD_TITLES[method]}**")
    image_count = net_record["data"]["train_images"] if "data" in net_record else ""
    rows: list[list[Cell]] = []
    source_numbers: dict[str, int] = {}
    for benchmark in results.benchmarks:
        cells: list[Cell] = [summarize_metric(results.scores[net, method, benchmark], name) for name in METRIC_TITLES]
        rows.append([SHORT_BENCHMARK_TITLES[benchmark], title, image_count, *cells, "measured here"])
        for result in BENCHMARK_RESULTS[benchmark]:
            values = (getattr(result, name) for name in METRIC_TITLES)
            cells = ["" if value is None else f"{value:.2f}" for value in values]
            source_number = source_numbers.setdefault(result.source, len(source_numbers) + 1)
            rows.append(
                [SHORT_BENCHMARK_TITLES[benchmark], result.method, result.training_images, *cells, str(source_number)]
            )
    header = ["Benchmark", "Method", "Training images", *METRIC_TITLES.values(), "Source"]
    notes = [f"{number}. From {source}." for source, number in source_numbers.items()]
    notes.append("\nAn empty cell is not in the source. The CB-VGG paper's own tables could not be obtained.")
    return TextTable(header, rows, notes, is_grouped=True)


def _build_ablation_table(results: Results) -> TextTable:
    """Return the paper's Table 7 for `results`: first-benchmark accuracy by training-set size and augmentation."""
    rows = []
    for net in ("half", "centre", "cbvgg"):
        if record := results.run["nets"].get(net):
            counts = record["data"]["people"], record["data"]["train_images"], record["schedule"]["iterations"]
            cells = [summarize_metric(results.scores[net, name, results.benchmarks[0]]) for name in PAPER_METHODS]
            rows.append([*counts, "centre" if net == "centre" else "random", *cells])
    header = ["Identities", "Images", "Iterations", "Training crops", *(METHOD_TITLES[name] for name in PAPER_METHODS)]
    return TextTable(header, rows)


def _describe_setup(results: Results) -> str:
    run, net = results.run, results.main_net
    details = {SHORT_BENCHMARK_TITLES[name]: results.scores[net, "fc7", name][0].details for name in results.benchmarks}
    if settings := run.get("settings"):
        data = run["nets"][net]["data"]
        lines = [
            f"The nets have {settings['width']:g} of the paper's width, `fc6` and `fc7` of {settings['fc']:,}, and a "
            f"{settings['input_size']}-pixel input. They were trained on {data['train_images']:,} images of "
            f"{data['people']:,} identities, with {format_seed_count(len(run['seeds']))} per net.",
            _describe_exclusion(data, run.get("exclusion")),
            *(_describe_user_net(name, run["nets"][name]) for name in results.user_nets),
        ]
    else:
        lines = ["The net is external. Its last named blob is reported as `fc7`."]
        for title in details:
            overlap = details[title].get("training_overlap", {"status": "unknown", "identities": 0})
            lines.append(f"{title}: {describe_overlap(overlap['status'], overlap['identities'])}")
    crops = {title.partition("-")[0]: details[title]["face_crops"] for title in details}  # CFP has one count
    misses = [f"{counts.get('missed', 0):,} of {name}'s {sum(counts.values()):,}" for name, counts in crops.items()]
    lines.append(f"The detector missed {' and '.join(misses)} faces, which got a fixed box; no pair was dropped.")
    return "\n".join(lines)


def _describe_user_net(net: str, record: dict[str, Any]) -> str:
    """Return a sentence on the user's variant `net`, from its `record` in run.json."""
    solver, schedule = record["user_solver"], record["schedule"]
    return (
        f"{get_net_title(net)} has {solver['weight_count']:,} weights, and was trained on the same faces for "
        f"{schedule['iterations']:,} iterations of {schedule['batch_size']:,} images. Its embedding counts as `fc7`."
    )


def _describe_exclusion(set_metadata: dict[str, Any], exclusion: dict[str, Any] | None) -> str:
    """Return sentences on the identities that were excluded from the training set with `set_metadata`.

    `exclusion` has the counts by reason, or is None if run.json does not record them.
    """
    total_count = set_metadata["test_people_left_out"]
    text = f"Identities excluded from training: {total_count:,}"
    if exclusion is None:
        return f"{text}, matched by name or by a duplicate of a test image. Other test identities may remain."
    by_label, by_name = exclusion["by_label"], exclusion["by_name"]
    by_face = set_metadata.get("matched_by_face", 0)
    by_duplicate = total_count - by_label - by_name - by_face
    counts = [f"{by_label:,} by identity label", f"{by_name:,} by name"]
    if by_face:
        counts.append(f"{by_face:,} by the compact model's face search")
    text += f" ({', '.join(counts)} and {by_duplicate:,} by a duplicate image)."
    if exclusion["lists"]:
        text += f" Besides the test sets, `--exclude` listed {', '.join(f'`{name}`' for name in exclusion['lists'])}."
    if known_count := exclusion["known_test_identities"]:
        text += f" Of these, {known_count:,} are CelebA identities that a face model matched to LFW or CFP."
        text += " That list is model-labelled, and may be incomplete."
    elif exclusion.get("has_face_search") and not exclusion["has_names"]:
        text += " The training set has no names to compare, so test identities that the search missed may remain."
    elif not exclusion["has_names"]:
        text += " The training set has no names to compare, so other test identities may remain."
    return text


def summarize_metric(scores_by_seed: Sequence[Scores], metric: str = "accuracy", decimal_count: int = 2) -> Estimate:
    """Return the mean of `metric` over `scores_by_seed`, with its standard deviation over folds, to `decimal_count`."""
    fold_values = stack_fold_metrics(scores_by_seed, metric).mean(axis=0)
    return Estimate.from_deviation(fold_values.mean(), fold_values.std(ddof=1), decimal_count)
