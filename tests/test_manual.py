"""The manual's examples, reference page, links and generated tables."""

import pkgutil
import re
import runpy
import shutil
import socket
from pathlib import Path

import pytest

import caffe
import faceverify
from caffe.cli import REQUIRED_FLAGS
from faceverify.commands import list_command_names
from faceverify.performance.tables import fill_blocks, list_block_names
from manual.overrides import EXTRA_ARGUMENTS, SKIP_REASONS, find_pattern
from manual.pages import PAGES, ROOT, find_code_blocks, find_examples
from manual.runner import ENTRY_POINTS, parse_example, run_example
from manual.sample_files import create_clone

TEXTS = {page: (ROOT / page).read_text(encoding="utf-8") for page in PAGES}
EXAMPLES = {page: examples for page, text in TEXTS.items() if (examples := find_examples(text))}
RUNNABLE = {
    page: [example for example in examples if not find_pattern(example, SKIP_REASONS)]
    for page, examples in EXAMPLES.items()
}
REFERENCE_NAMES = set(re.findall(r"`([^`(\n]+)[^`\n]*`", TEXTS["docs/reference.md"]))


@pytest.fixture(scope="module")
def clone(tmp_path_factory, faces):
    root = tmp_path_factory.mktemp("clone")
    create_clone(root, faces)
    return root


@pytest.fixture(scope="module")
def generated_blocks():
    return runpy.run_path(str(ROOT / "scripts/write_manual_tables.py"))["build_all_blocks"]()


@pytest.fixture(autouse=True)
def blocked_network(monkeypatch):
    def fail_connection(*arguments, **_):
        pytest.fail(f"an example opened a connection: {arguments}")

    monkeypatch.setattr(socket, "getaddrinfo", fail_connection)
    monkeypatch.setattr(socket.socket, "connect", fail_connection)


def check_examples(page, examples, check):
    for example in examples:
        try:
            check(example)
        except BaseException as error:
            error.add_note(f"In the block at {page}:{example.line_number}: {example.text}")
            raise


@pytest.mark.parametrize("page", [page for page in RUNNABLE if RUNNABLE[page]])
def test_page_examples_run(page, clone, tmp_path, monkeypatch, request):
    script = "\n".join(example.text for example in RUNNABLE[page])
    namespace = {}
    monkeypatch.chdir(shutil.copytree(clone, tmp_path / "clone", symlinks=True))
    if "~/bvlc" in script:
        Path("bvlc").symlink_to(request.getfixturevalue("bvlc_prefix"))
    if "draw_net" in script and not shutil.which("dot"):
        pytest.skip("needs Graphviz")
    monkeypatch.delenv("BVLC_CAFFE", raising=False)  # a page must set it
    check_examples(page, RUNNABLE[page], lambda example: run_example(example, namespace, monkeypatch))


@pytest.mark.parametrize("page", EXAMPLES)
def test_page_examples_parse_unmodified(page):
    check_examples(page, EXAMPLES[page], parse_example)


def test_commands_appear_only_in_sh_and_python_blocks():
    command = re.compile(rf"^(\$ |>>> |(from|import|make|pip|python|{'|'.join(ENTRY_POINTS)}) (?!\w+: error))", re.M)
    unmarked_blocks = [
        f"{page}:{block.line_number}"
        for page, text in TEXTS.items()
        for block in find_code_blocks(text)
        if block.language not in ("sh", "python")
        and (block.language not in ("", "text", "json") or command.search(block.text))
    ]
    assert unmarked_blocks == [], "mark commands as sh or python, and output as text or json"


@pytest.mark.parametrize(
    ("table", "pages"), [(SKIP_REASONS, EXAMPLES), (EXTRA_ARGUMENTS, RUNNABLE)], ids=["skipped", "shortened"]
)
def test_every_override_matches_an_example(table, pages):
    assert set(table) - {find_pattern(example, table) for examples in pages.values() for example in examples} == set()


def test_find_examples_follows_shell_syntax():
    script = 'net="-a 1"\npython tools/x.py $net \\\n  "b c"  # it\'s d\n\ny && z "$net"\n'
    examples = find_examples(f"Text\n```sh\n{script}```\n\n- item\n  ```python\n  pass\n  ```\n```\nprose\n```")
    assert [(example.line_number, example.argv or example.text) for example in examples] == [
        (2, ("faceverify", "x", "-a", "1", "b c")),
        (2, ("y",)),
        (2, ("z", "-a 1")),
        (11, "pass\n"),
    ]


@pytest.mark.parametrize(
    ("language", "text", "error"),
    [
        ("sh", "faceverify verify absent.jpg absent.jpg", AssertionError),
        ("sh", "faceverify compare a b", AssertionError),
        ("sh", "caffe device_query [-gpu 0]", AssertionError),
        ("sh", "unlisted --thing", AssertionError),
        ("python", "module(images)", NameError),
    ],
)
def test_run_example_fails_on_invalid_example(language, text, error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = find_examples(f"```{language}\n{text}\n```")
    with pytest.raises(error):
        run_example(example, {}, monkeypatch)


def test_run_example_fails_on_network_access(monkeypatch):
    (example,) = find_examples("```python\nclient.connect(server.getsockname())\n```")
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.socket() as client,
        pytest.raises(pytest.fail.Exception, match="opened a connection"),
    ):
        run_example(example, {"server": server, "client": client}, monkeypatch)


@pytest.mark.parametrize(
    "text",
    ["faceverify fetch_data lwf", "torchrun -m caffe train -gpu all", "python benchmarks/absent.py", "make tset"],
)
def test_parse_example_fails_on_invalid_skipped_example(text):
    (example,) = find_examples(f"```sh\n{text}\n```")
    assert find_pattern(example, SKIP_REASONS)
    with pytest.raises((AssertionError, SystemExit)):
        parse_example(example)


def test_reference_lists_exactly_the_existing_commands():
    commands = {f"faceverify {name}" for name in list_command_names()}
    commands |= {f"caffe {command}" for command in REQUIRED_FLAGS}
    assert {name for name in REFERENCE_NAMES if re.fullmatch(r"(faceverify|caffe) [a-z_]+", name)} == commands
    assert set(ENTRY_POINTS) - REFERENCE_NAMES == set()


def test_reference_lists_every_public_name():
    names = {f"{package.__name__}.{name}" for package in (caffe, faceverify) for name in package.__all__}
    for module, imported in re.findall(r"^from ((?:caffe|faceverify)\S*) import (.+)", "".join(TEXTS.values()), re.M):
        names |= {f"{module}.{name}" for name in imported.split(", ")}
    assert names - REFERENCE_NAMES == set()


def test_reference_names_are_importable():
    names = [name for name in REFERENCE_NAMES if re.fullmatch(r"(faceverify|caffe)(\.\w+)+", name)]
    assert names and all(pkgutil.resolve_name(name) is not None for name in names)


def test_links_resolve_to_files_and_headings():
    def read_anchors(file):
        headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken_links = []
    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", TEXTS[page])]
    for page, file, anchor in links:
        target = (ROOT / page).parent / file if file else ROOT / page
        if not target.exists() or (anchor and anchor not in read_anchors(target)):
            broken_links.append((page, file, anchor))
    assert links and broken_links == []


@pytest.mark.parametrize("page", [page for page in PAGES if "<!-- generated:" in TEXTS[page]])
def test_generated_tables_are_current(page, generated_blocks):
    assert set(list_block_names(TEXTS[page])) <= set(generated_blocks)
    assert fill_blocks(TEXTS[page], generated_blocks) == TEXTS[page], "run scripts/write_manual_tables.py"


def test_model_card_table_is_current(generated_blocks):
    text = (ROOT / "python/faceverify/compact/CARD.md").read_text(encoding="utf-8")
    assert list_block_names(text) and fill_blocks(text, generated_blocks) == text
