import json
import logging
import sys

import pytest

from tailrace.service.logs import LineFormatter

FORGERY = "x\n2026-01-01 ERROR forged\r\x1b[2J\x85\u2028"


@pytest.mark.parametrize("as_json", [False, True])
def test_nothing_in_an_event_can_start_another_line(as_json):
    try:
        raise ValueError(FORGERY)
    except ValueError:
        given = {"msg": f"{FORGERY}!", "fields": {"path": FORGERY}, "exc_info": sys.exc_info()}
    line = LineFormatter(as_json).format(logging.makeLogRecord(given | {"levelname": "INFO"}))
    assert line.isascii()
    assert line.isprintable()
    assert line.count("forged") == 3
    assert not as_json or json.loads(line)["path"] == FORGERY
