"""Chat templates for the models that are published without one. Their files are in `templates/`."""

from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).with_name("templates")


def builtin_template(config: Any) -> str | None:
    """The template for the model that this transformers config describes, if we have one."""
    match getattr(config, "model_type", None):
        case "deepseek_v32":
            return _read("deepseek_shared") + _read("deepseek_v32")
        case "deepseek_v4":
            # No config names its release, but only those after the preview describe DSpark drafts.
            later = any(key.startswith("dspark_") and value for key, value in vars(config).items())
            release = f"{{%- set preview = preview | default({str(not later).lower()}) -%}}\n"
            return _read("deepseek_shared") + release + _read("deepseek_v4")
    return None


def _read(name: str) -> str:
    return (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
