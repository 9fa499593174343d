"""When the engine gets a process of its own."""

import pytest

from tailrace import StartupError
from tailrace.service.processes import children
from tailrace.service.settings import Given, build_settings


def placed(**flags):
    given = {name: Given(value, f"--{name}") for name, value in {"model": "m", **flags}.items()}
    return children.with_engine_placed(build_settings(given)).engine_process


@pytest.mark.parametrize(
    ("driver", "visible", "flags", "expected"),
    [
        (True, None, {}, True),
        (True, "1", {}, True),
        (True, "", {}, False),
        (True, None, {"device": "cpu"}, False),
        (True, None, {"engine_process": "false"}, False),
        (False, None, {}, False),
        (False, None, {"device": "cuda"}, True),
        (False, None, {"engine_process": "true"}, True),
        (False, None, {"api_workers": "2"}, True),
    ],
)
def test_a_gpu_or_several_front_ends_need_one(
    monkeypatch, tmp_path, driver, visible, flags, expected
):
    monkeypatch.setattr(children, "_GPU_DRIVERS", [tmp_path if driver else tmp_path / "none"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert placed(**flags) is expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"api_workers": "2", "engine_process": False}, "several front ends need the engine in a"),
        ({"api_workers": "65"}, "must be a whole number from 1 to 64"),
        ({"engine_process": "maybe"}, "must be true or false"),
    ],
)
def test_what_cannot_work_is_refused(flags, message):
    with pytest.raises(StartupError, match=message):
        placed(**flags)
