"""Start-up and logging of the `faceverify` command."""

import logging
import signal

import pytest

from faceverify import cli


def test_main_exits_130_on_sigint_during_imports(monkeypatch):
    monkeypatch.setattr(cli, "build_parser", lambda: signal.raise_signal(signal.SIGINT))
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    try:
        with pytest.raises((SystemExit, KeyboardInterrupt)) as raised:
            cli.main(["fit"])
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert (raised.type, raised.value.args) == (SystemExit, (130,))


def test_log_to_console_routes_by_level_without_duplicates(capsys):
    logger = logging.getLogger("faceverify.example")
    with cli.log_to_console():
        with cli.log_to_console():
            logger.debug("hidden")
            logger.info("progress")
        logger.warning("problem")
    logger.info("hidden")
    assert capsys.readouterr() == ("progress\n", "problem\n")
