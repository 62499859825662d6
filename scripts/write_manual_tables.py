"""Regenerate the marked blocks of the README and the manual from results/ and the public API."""

import inspect
import re
from annotationlib import Format
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name

from faceverify.evaluation.scores import load_scores
from faceverify.experiments.cbvgg import results as cbvgg_results
from faceverify.experiments.cbvgg.claims import evaluate_claims
from faceverify.experiments.cbvgg.tables import build_verdict_table, summarize_metric
from faceverify.experiments.siamese import results as siamese_results
from faceverify.experiments.siamese.tables import summarize_eer
from faceverify.performance.results import read_results
from faceverify.performance.tables import build_blocks, fill_blocks
from faceverify.report.evaluation_summary import SHORT_BENCHMARK_TITLES
from faceverify.report.text_tables import format_markdown_table

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "results"
BENCHMARKS = ("LFW", "FF", "FP")
# The score files of each model, as glob patterns under results/.
CBVGG_SCORES = {
    "VGG, 48 pixels, fusion and LMNN": "cbvgg/small/scores/vgg-seed0-fusion-lmnn.npz",
    "CB-VGG, 48 pixels, fusion and LMNN": "cbvgg/small/scores/cbvgg-seed0-fusion-lmnn.npz",
    "CB-VGG, 64 pixels, fusion and LMNN": "cbvgg/medium-*/scores/cbvgg-seed0-fusion-lmnn.npz",
    "CB-VGG, full size, fusion and LMNN": "cbvgg/large-*/scores/cbvgg-seed0-fusion-lmnn.npz",
}
COMPACT_SCORES = {"The packaged model": "compact/scores.npz"}
PUBLIC_SCORES = {"A public MobileFaceNet": "mobilefacenet/scores.npz"}
STRONG_NET_RESULTS = {"The packaged net": "cbvgg/given-weights-*", "MobileFaceNet": "cbvgg/given-mobilefacenet-*"}
SIAMESE_TITLES = {
    "baseline": "Supervised baseline (paper: 7.93)",
    "k10": "**The paper's method**, k = 10 (paper: 6.90)",
    "true_pairs": "The same net on true pairs",
    "autoencoder": "The autoencoder's cosine",
    "gradients": "HOG",
    "gradients_whitened": "HOG, whitened",
    "gradients_random": "HOG, whitened by random pairs",
    "dinov2_whitened": "DINOv2, whitened",
}
VERIFIER_METHODS = (
    "load verify verify_pairs try_pairs embed embed_images find_faces embed_all_faces create_template crop "
    "operating_point get_threshold is_confirmed"
)
GALLERY_METHODS = "load save enroll enroll_many remove identify identify_faces identify_images"
FACEVERIFY_API = (
    "Verifier",
    *(f"Verifier.{method}" for method in VERIFIER_METHODS.split()),
    *("FaceRegion", "verifier.draw_faces", "fit_verifier"),
    *("Template", "Template.to_bytes", "Template.from_bytes", "Template.save", "Template.load", "Gallery"),
    *(f"Gallery.{method}" for method in GALLERY_METHODS.split()),
    *("NPDDetector", "NPDDetector.detect", "NPDDetector.main_face", "NPDDetector.steady"),
    *("LandmarkDetector", "LandmarkDetector.detect", "LandmarkDetector.find_main_face"),
    *("detection.load_cascade", "detection.save_cascade", "images.read_image", "preprocessing.alignment.align_face"),
    *("LMNN", "mine_pairs", "siamese.whitening.fit_whitening", "report.write_report"),
)
CAFFE_API = ("fast.FastNet", "to_torch", "to_onnx", "formats.database.open_database", "formats.database.write_database")


def format_accuracy_rows(patterns: dict[str, str]) -> list[list[str]]:
    rows = []
    for title, pattern in patterns.items():
        results = {scores.name: scores for path in RESULTS.glob(pattern) for scores in load_scores(path)}
        cells = {name: summarize_metric([scores], decimal_count=1).text for name, scores in results.items()}
        rows.append([title, *(cells.get(name, "") for name in BENCHMARKS)])
    return rows


def format_verdicts() -> str:
    verdicts = evaluate_claims(cbvgg_results.load_results(RESULTS / "cbvgg/small"))
    table = build_verdict_table([verdict for verdict in verdicts if verdict.benchmark == "LFW"])
    columns = {"Claim": "Claim", "Difference": "Comparison", "Accuracy": "Points", "Verdict": "Verdict"}
    return table.select_columns(columns).format_markdown().replace("**", "")


def format_strong_net_gains() -> str:
    rows = []
    for title, pattern in STRONG_NET_RESULTS.items():
        (directory,) = RESULTS.glob(pattern)
        verdicts = evaluate_claims(cbvgg_results.load_results(directory))
        for step in ("Fusion", "LMNN"):
            if gains := {item.benchmark: item.accuracy for item in verdicts if item.claim == f"{step} helps"}:
                rows.append([title, step, *(gains[name].to_estimate(2).text for name in BENCHMARKS)])
    return format_markdown_table(["Net", "Step", *(SHORT_BENCHMARK_TITLES[name] for name in BENCHMARKS)], rows)


def format_speedups() -> str:
    results = read_results(RESULTS / "benchmark.json")
    rows = []
    for case, title, unit in (("train", "Training", "images/s"), ("extract", "Feature extraction", "crops/s")):
        ours, bvlc = (results[case]["entries"][name] for name in ("Ours", "BVLC Caffe"))
        rates = [f"{entry[unit]:.3g} ({entry['precision']})" for entry in (ours, bvlc)]
        rows.append([f"{title}, {unit}", *rates, f"{ours[unit] / bvlc[unit]:.1f}x"])
    return format_markdown_table(["Full-size CB-VGG", "Ours", "BVLC Caffe", "Speedup"], rows)


def format_api(package: str, names: Sequence[str]) -> str:
    """Tabulate each name's signature, without annotations, and the first paragraph of its docstring."""
    rows = []
    for name in names:
        member = resolve_name(f"{package}.{name}")
        parameters = inspect.signature(member, annotation_format=Format.STRING).parameters.values()
        signature = inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])
        arguments = re.sub(r"\w+Path\(.*?\)", "<packaged>", str(signature))
        call = name if name == "Verifier" else name + arguments  # a Verifier is created by Verifier.load
        summary = (inspect.getdoc(member) or "").partition("\n\n")[0]
        rows.append([f"`{package}.{call}`", " ".join(summary.split())])
    return format_markdown_table(["Name", "Purpose"], rows)


def build_all_blocks() -> dict[str, str]:
    header = ["Model", *(SHORT_BENCHMARK_TITLES[name] for name in BENCHMARKS)]
    cbvgg_rows = format_accuracy_rows(CBVGG_SCORES)
    compact_rows = format_accuracy_rows(COMPACT_SCORES)
    siamese = siamese_results.load_results(RESULTS / "siamese/small")
    siamese_rows = [
        [title, *(summarize_eer(siamese[subset][name]).text for subset in ("val", "thirty"))]
        for name, title in SIAMESE_TITLES.items()
    ]
    published_row = ["CB-VGG, as published", "99.07", "", ""]
    blocks = {
        "headline": format_markdown_table(header, [published_row, cbvgg_rows[-1], *compact_rows]),
        "headline_speed": format_speedups(),
        "cbvgg_accuracy": format_markdown_table(header, cbvgg_rows),
        "cbvgg_verdicts": format_verdicts(),
        "strong_net_gains": format_strong_net_gains(),
        "compact_accuracy": format_markdown_table(header, compact_rows + format_accuracy_rows(PUBLIC_SCORES)),
        "siamese": format_markdown_table(["Method", "Val", "Thirty"], siamese_rows),
        "faceverify_api": format_api("faceverify", FACEVERIFY_API),
        "caffe_api": format_api("caffe", CAFFE_API),
    }
    for path in [*RESULTS.glob("*.json"), RESULTS / "compact/run.json"]:
        blocks |= build_blocks(read_results(path))
    float32_blocks = build_blocks(read_results(RESULTS / "float32/benchmark.json"))
    return blocks | {f"{name}_float32": block for name, block in float32_blocks.items()}


if __name__ == "__main__":
    all_blocks = build_all_blocks()
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), ROOT / "python/faceverify/compact/CARD.md"]:
        page.write_text(fill_blocks(page.read_text("utf-8"), all_blocks), "utf-8")
