"""The benchmark's process monitor, reference checks, result files and tables. No test asserts a timing."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import caffe
from caffe.cli import REQUIRED_FLAGS
from caffe.system.runtime import CPU, resolve_device, resolve_precision
from faceverify import LMNN, mine_pairs
from faceverify.cli import build_parser, main
from faceverify.commands import list_command_names
from faceverify.config import NetShape, Preprocessing
from faceverify.models import compact
from faceverify.models.vgg import VggConfig, generate_prototxts
from faceverify.performance import quality, runner
from faceverify.performance.cases import commands, extraction, training
from faceverify.performance.context import ENTRY_POINTS, BenchmarkContext, BenchmarkInputs
from faceverify.performance.results import merge_result, read_results
from faceverify.performance.runner import CommandFailedError, NotMeasuredError, ProcessResult, run_process
from faceverify.performance.sizes import TINY_SIZES
from faceverify.performance.suite import BVLC, CASES, FIT_TIME, IMAGE_RATE, NOT_MEASURED, OURS, PRECISION, PYTORCH
from faceverify.performance.tables import build_blocks, fill_blocks, format_result, list_block_names
from faceverify.performance.workers.plain_compact import build_encoder
from faceverify.performance.workers.plain_torch import CBVGG

ROOT = Path(__file__).parents[3]


@pytest.fixture
def context(tmp_path):
    """A tiny benchmark context whose LFW directory has six noise images."""
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(6, 70, 70, 3), dtype=np.uint8)):
        (identity_directory := tmp_path / f"lfw/lfw/{index % 2}").mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(identity_directory / f"{index}.jpg"), pixels)
    return BenchmarkContext(BenchmarkInputs(tmp_path), TINY_SIZES, tmp_path).create_subcontext("work")


def run_python(code, directory, **options):
    return run_process([sys.executable, "-S", "-c", code], directory, os.environ, **options)


def test_peak_memory_excludes_parent_process(tmp_path):
    assert run_python("pass", tmp_path).peak_bytes < 50e6  # the parent uses several times that
    assert 200e6 < run_python("b'x' * 200_000_000 + b''", tmp_path).peak_bytes < 250e6


def test_run_process_reports_last_line_on_failure(tmp_path):
    with pytest.raises(CommandFailedError, match="status 1: ModuleNotFoundError: No module named 'absent'"):
        run_python("import absent", tmp_path)
    with pytest.raises(CommandFailedError, match="did not start"):
        run_process([tmp_path / "absent"], tmp_path, os.environ)


def test_run_process_rejects_traceback_with_allowed_status(tmp_path):
    assert run_python("raise SystemExit(1)", tmp_path, allowed_status=1).status == 1
    with pytest.raises(CommandFailedError, match="ZeroDivisionError"):
        run_python("1 / 0", tmp_path, allowed_status=1)


def test_run_process_stops_at_text_split_across_reads(tmp_path):
    code = "import os, time; os.write(1, b'Itera'); time.sleep(0.1); os.write(1, b'tion 2'); time.sleep(20); print(3)"
    assert "".join(line for _, line in run_python(code, tmp_path, stop_at="Iteration 2").lines) == "Iteration 2"


def test_run_process_joins_line_split_across_reads(tmp_path):
    code = "import os, time; os.write(1, b'a\\nb'); time.sleep(0.1); os.write(1, b'c\\nd')"
    assert [line for _, line in run_python(code, tmp_path).lines] == ["a", "bc", "d"]


def test_steady_rate_ignores_warm_up_and_repeated_counts():
    lines = [(0, "n 0"), (50, "n 10"), (60, "n 20"), (61, "other"), (62, "n 40"), (64, "n 60"), (99, "n 60")]
    assert ProcessResult(0, 99, 0, 0, lines).compute_steady_rate(r"n (\d+)") == 10
    with pytest.raises(NotMeasuredError, match="too short"):
        ProcessResult(0, 99, 0, 0, lines[:2]).compute_steady_rate(r"n (\d+)")
    with pytest.raises(CommandFailedError, match="no output line matches"):
        ProcessResult(0, 99, 0, 0, lines).compute_steady_rate(r"Iteration (\d+)")


def test_context_clears_kernel_environment_variables_and_disables_gpu(context, monkeypatch):
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Haswell")
    environment = context.run_python(
        "-c", "import json, os; print(json.dumps({k: v[:9] for k, v in os.environ.items()}))"
    ).json_output
    assert "OPENBLAS_CORETYPE" not in environment and environment["CUDA_VISIBLE_DEVICES"] == ""


def test_reference_objective_matches_lmnn():
    # Each of the 4 anchors has a pull term of 1; the 2 inner ones have an impostor at distance 1, so a hinge of 1.
    assert quality.compute_lmnn_objective(np.arange(4.0)[:, None], np.array([0, 0, 1, 1]), np.eye(1), 3) == 6
    x, y = np.random.default_rng(0).normal(size=(60, 4)), np.arange(60) % 7
    model = LMNN(max_iter=5).fit(x, y)
    assert quality.compute_lmnn_objective(x, y, model.components_, 3) == pytest.approx(model.objective_, rel=1e-5)


def test_exact_fraction_detects_single_incorrect_pair():
    x, y = np.random.default_rng(0).normal(size=(2, 50, 8))
    for pairs, points in zip(mine_pairs(x, y, 3, -1, -1), (x, y), strict=True):
        assert quality.compute_exact_fraction(pairs, x, points, np.arange(10), 3) == 1
        pairs[4, 1] += 1
        assert quality.compute_exact_fraction(pairs, x, points, np.arange(10), 3) == 0.9


def test_handwritten_module_matches_cbvgg(tmp_path):
    shape = NetShape(0.125, 16, 64, 5)
    (tmp_path / "net.prototxt").write_text(generate_prototxts(VggConfig(shape))["cbvgg_deploy.prototxt"])
    torch.manual_seed(0)
    net, module = caffe.Net(str(tmp_path / "net.prototxt"), caffe.TEST), CBVGG(0.125, 16, 64, 5).eval()
    for blob, values in zip(
        (blob for blobs in net.params.values() for blob in blobs), module.parameters(), strict=False
    ):
        blob.data[...] = values.detach()
    images = torch.randn(1, 3, 64, 64)
    expected = net.forward(data=images.numpy())["fc7"]
    assert expected.any() and module.compute_features(images).detach().numpy() == pytest.approx(expected, abs=1e-3)


def test_handwritten_encoder_matches_compact_net(tmp_path):
    config = compact.CompactConfig(input_size=32, preprocessing=Preprocessing(32, "landmarks", align=True))
    (tmp_path / "net.prototxt").write_text(compact.generate_prototxts(config)["compact_deploy.prototxt"])
    torch.manual_seed(0)
    net, encoder = caffe.Net(str(tmp_path / "net.prototxt"), caffe.TEST), build_encoder(32).eval()
    parameters = encoder.parameters()
    for layer in net.layers:
        values = (0, 1, 1) if layer.type == "BatchNorm" else (parameter.detach() for parameter in parameters)
        for blob, value in zip(layer.blobs, values, strict=False):
            blob.data[...] = value
    images = torch.randn(1, 3, 32, 32)
    expected = net.forward(data=images.numpy())["fc7"]
    assert expected.any() and encoder(images).detach().numpy() == pytest.approx(expected, abs=1e-5)


def test_compact_case_trains_both_implementations_at_same_precision(context):
    entries = training.measure_train_compact(context)
    assert [entries[name].get(PRECISION) for name in (OURS, PYTORCH)] == [resolve_precision("auto", CPU)] * 2, entries


def test_streaming_case_runs_both_implementations(context, bvlc_prefix):
    entries = training.measure_streaming(replace(context, inputs=replace(context.inputs, bvlc_prefix=bvlc_prefix)))
    assert [IMAGE_RATE in entries[name] for name in (OURS, BVLC)] == [True, True], entries


def test_gpu_case_runs_on_available_device(context):
    entries = training.measure_gpu_train_small(replace(context, uses_gpu=True))
    for name in (OURS, PYTORCH):
        assert entries[name]["first loss"] == pytest.approx(np.log(TINY_SIZES.net.classes), rel=0.05), entries
    assert entries[OURS][PRECISION] == resolve_precision("auto", resolve_device(None))


def test_openvino_worker_blocks_telemetry_import(tmp_path):
    """The telemetry package is replaced by a stub that exits the process, so no event can be sent."""
    if not os.environ.get("BENCHMARK_PEERS"):
        pytest.skip("set BENCHMARK_PEERS to the prefix of scripts/install-benchmark-peers")
    (tmp_path / "openvino_telemetry.py").write_text("import os; os._exit(77)")

    def run_in_peer_environment(code):
        command = [Path(os.environ["BENCHMARK_PEERS"]).absolute() / "bin/python", "-c", code]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert run_in_peer_environment("import openvino").returncode == 77
    worker_path = str(runner.WORKER_DIRECTORY / "forward.py")
    script = f"import runpy; runpy.run_path({worker_path!r})['load_openvino']('absent.onnx', '', None)"
    process = run_in_peer_environment(script)
    assert process.returncode == 1 and "absent.onnx" in process.stderr.partition("RuntimeError")[2]


@pytest.fixture
def parsed_arguments(monkeypatch):
    """A list that receives the parsed arguments of each faceverify command; the commands are not executed."""
    parser, calls = build_parser(), []

    def parse_command(context, command, *_, **__):
        if "faceverify.cli" in str(command[3]):
            calls.append(parser.parse_args(map(str, command[4:])))
        return ProcessResult(0, 1, 1, 1, [])

    monkeypatch.setattr(BenchmarkContext, "_run_process", parse_command)
    return calls


def test_int8_accuracy_scores_unfused_embedding(context, parsed_arguments, monkeypatch):
    """`--alpha` must be 0: the compact model's fc6 is its unnormalized embedding, and must not be fused with it."""
    monkeypatch.setattr(extraction.int8, "is_available", lambda device: True)
    extraction.measure_int8_accuracy(context)
    assert [(args.precision, args.alpha, args.pca, args.lmnn) for args in parsed_arguments] == [
        (precision, 0, 0, False) for precision in ("float32", "int8")
    ]


def test_int8_is_not_measured_without_vnni(context, parsed_arguments, monkeypatch):
    monkeypatch.setattr(extraction.int8, "is_available", lambda device: False)
    entries = extraction.measure_int8_accuracy(context)
    assert "VNNI" in entries["Ours, int8"][NOT_MEASURED]
    assert [args.precision for args in parsed_arguments] == ["float32"]


def test_commands_case_covers_all_commands_with_valid_flags(context, parsed_arguments):
    timed_commands = {label.split("`")[1] for label in commands.measure_commands(context)}
    assert {"fit", "demo", "mine_pairs"} <= {args.command for args in parsed_arguments}
    expected = {f"faceverify {name}" for name in list_command_names()} | ENTRY_POINTS.keys()
    expected |= {f"caffe {command}" for command in REQUIRED_FLAGS}
    assert expected - timed_commands == {
        "faceverify",
        "faceverify benchmark",
        "caffe",
        "caffe train",
    }  # it has its own cases


def test_benchmark_merges_results_and_reports_missing_prerequisites(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BENCHMARK_PEERS", raising=False)
    Path("page.md").write_text("Preserved.\n<!-- generated: mining -->\nStale.\n<!-- end -->\nPreserved too.\n")
    main(["benchmark", "mining", "--tiny"])
    main(["benchmark", "train", "--tiny", "--data", ".", "--page", "page.md"])
    results, page = json.loads(Path("output/benchmark.json").read_text()), Path("page.md").read_text()
    assert "no directory lfw" in results["train"][NOT_MEASURED] and results["mining"]["hardware"]
    assert "--peers" in results["mining"]["entries"]["FAISS IndexFlatIP"][NOT_MEASURED]
    assert "| exact anchors, % | 100 |" in page and "Stale" not in page and page.count("Preserved") == 2
    assert "| wall time, s |" in capsys.readouterr().out and "wall time" not in page
    with pytest.raises(SystemExit, match="size tiny, not full"):
        main(["benchmark", "mining"])


def test_merge_result_preserves_measured_result_without_gpu(tmp_path):
    results_path, stored_result = tmp_path / "results.json", {"size": "full", "entries": {}}
    merge_result(results_path, "gpu_train", stored_result)
    merge_result(results_path, "gpu_train", {"size": "full", NOT_MEASURED: "PyTorch detects no GPU"})
    assert read_results(results_path) == {"gpu_train": stored_result}


@pytest.mark.parametrize(("case", "failed_entry"), [("mining", "mining: Ours: "), ("train", "train: ")])
def test_benchmark_fails_on_crash_and_preserves_stored_result(context, tmp_path, monkeypatch, case, failed_entry):
    """The case `mining` crashes in a timed worker, and the case `train` crashes in its setup."""
    (tmp_path / "faceverify.py").write_text("raise RuntimeError('simulated crash')")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT / 'python'}")
    results_path = tmp_path / "results.json"
    stored_text = json.dumps({case: {"size": "tiny", "entries": {OURS: {"wall time, s": 1}}}})
    results_path.write_text(stored_text)
    with pytest.raises(
        SystemExit, match=f"{failed_entry}the command exited with status 1: RuntimeError: simulated crash"
    ):
        main(["benchmark", case, "--tiny", "--data", str(tmp_path), "--out", str(results_path)])
    assert results_path.read_text() == stored_text


def test_merge_result_rejects_result_with_fewer_measurements(tmp_path):
    results_path = tmp_path / "results.json"
    complete_result = {"size": "full", "entries": {OURS: {IMAGE_RATE: 9}, BVLC: {IMAGE_RATE: 4}}}
    partial_result = {"size": "full", "entries": {OURS: {IMAGE_RATE: 8}, BVLC: {NOT_MEASURED: "absent"}}}
    results = [partial_result, partial_result, complete_result, partial_result]
    assert [merge_result(results_path, "train", result) for result in results] == [True, True, True, False]
    assert read_results(results_path) == {"train": complete_result}


@pytest.mark.parametrize(("metric", "expected_cell"), [(IMAGE_RATE, "4 (4.3x)"), (FIT_TIME, "4 (0.233x)"), ("n", "4")])
def test_table_shows_speedup_and_both_precisions(metric, expected_cell):
    entries = {OURS: {metric: 17.2, PRECISION: "bfloat16"}, BVLC: {metric: 4, PRECISION: "float32"}}
    table = format_result({"entries": entries})
    assert f"| {metric} | 17.2 | {expected_cell} |" in table
    assert "| precision | bfloat16 | float32 |" in table


def test_recorded_comparisons_include_precisions():
    results = read_results(ROOT / "results/benchmark.json")
    comparisons = [result.get("entries", {}) for name, result in results.items() if name != "commands"]
    assert all(PRECISION in metrics for entries in comparisons for metrics in entries.values())


def test_fill_blocks_preserves_other_blocks():
    text = "<!-- generated: a -->\nold\n<!-- end -->\n<!-- generated: b -->\nold\n<!-- end -->\n"
    assert fill_blocks(text, {"b": "new"}) == "new".join(text.rsplit("old", 1))


def test_saved_flag_prints_results_of_benchmark_script(capsys):
    main(["benchmark", "--saved", "--out", str(ROOT / "results/precision.json")])
    assert "| accuracy | 77.68% | 77.23% | -0.45% | -1.10% to 0.20% |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["lmmn"], "unknown case 'lmmn'"), (["--out", "other"], "not a benchmark"), (["--page", "other"], "no block"),
     (["--saved"], "no results"), (["--model", "other"], "together")],
)  # fmt: skip
def test_benchmark_rejects_invalid_arguments(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("other").write_text('{"accuracy": 1}')
    with pytest.raises(SystemExit, match=message):
        main(["benchmark", *arguments])
    assert Path("other").read_text() == '{"accuracy": 1}'


def test_manual_tables_match_recorded_results():
    paths = [*ROOT.glob("results/*.json"), ROOT / "results/compact/run.json"]
    all_results = [read_results(path) for path in paths]
    assert all(result["size"] == "full" for results in all_results for result in results.values())
    assert {"provenance", *CASES} <= set(list_block_names((ROOT / "docs/performance.md").read_text("utf-8")))
    blocks = {name: block for results in all_results for name, block in build_blocks(results).items()}
    for path in [*ROOT.glob("docs/**/*.md"), ROOT / "results/README.md"]:
        page = path.read_text("utf-8")
        assert page == fill_blocks(page, blocks), f"run `faceverify benchmark --saved --out RESULTS --page {path}`"
