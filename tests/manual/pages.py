"""Extraction of code blocks and commands from the manual's pages."""

import itertools
import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path
from string import Template

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md"))]
FENCED_BLOCK = re.compile(r"^ *(```+|~~~+) *(\S*)[^\n]*\n(.*?)^ *\1", re.M | re.S)
ASSIGNMENT = re.compile(r"(\w+)=(.*)")


@dataclass(frozen=True)
class CodeBlock:
    line_number: int
    language: str
    text: str


@dataclass(frozen=True)
class Example:
    """A Python block, or one shell command with its `argv`."""

    line_number: int
    text: str
    argv: tuple[str, ...] = ()


def find_code_blocks(markdown):
    return [
        CodeBlock(markdown.count("\n", 0, match.start()) + 1, match[2], textwrap.dedent(match[3]))
        for match in FENCED_BLOCK.finditer(markdown)
    ]


def find_examples(markdown):
    """Return the examples in page order. A shell variable stays defined to the end of its page."""
    examples = []
    variables = {}
    for block in find_code_blocks(markdown):
        if block.language == "python":
            examples.append(Example(block.line_number, block.text))
        elif block.language == "sh":
            commands = split_commands(block.text, variables)
            examples += [Example(block.line_number, shlex.join(argv), argv) for argv in commands]
    return examples


def split_commands(script, variables):
    """Yield each command's argv, with `python tools/X.py` as `faceverify X`.

    Pipes and redirections stay arguments, so an example that uses them fails to parse.
    """
    for line in script.replace("\\\n", " ").splitlines():
        line = re.sub(r"\bpython tools/(\w+)\.py", r"faceverify \1", Template(line).safe_substitute(variables))
        for is_separator, tokens in itertools.groupby(shlex.split(line, comments=True), "&&".__eq__):
            argv = tuple(tokens)
            if len(argv) == 1 and (assignment := ASSIGNMENT.fullmatch(argv[0])):
                variables[assignment[1]] = assignment[2]
            elif not is_separator:
                yield argv
