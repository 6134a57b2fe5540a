"""The handler through which commands show the library's messages."""

import io
import logging
import sys

from mercury.logs import log_to_stderr


def test_a_message_is_printed_once_and_bare_on_the_current_stderr(capsys, monkeypatch):
    root_handler = logging.StreamHandler(sys.stderr)
    monkeypatch.setattr(logging.getLogger(), "handlers", [root_handler])
    log_to_stderr()
    log_to_stderr()
    logger = logging.getLogger("mercury.anything")
    logger.debug("hidden")
    logger.info("step %d", 3)
    assert capsys.readouterr() == ("", "step 3\n")

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", replaced := io.StringIO())
        logger.warning("warning: late")
    assert replaced.getvalue() == "warning: late\n"
