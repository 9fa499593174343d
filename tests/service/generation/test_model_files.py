"""Model folders as people really save them."""

import pytest

from tailrace import Engine, StartupError
from tests.support.checkpoints import TEMPLATE, copy_of

CONFIGS = ["config.json", "generation_config.json", "chat_template.jinja"]
TOKENIZER = ["tokenizer.json", "tokenizer_config.json"]


@pytest.fixture
def folder(tiny, tmp_path):
    folder = copy_of(tiny(), tmp_path / "mön modèle [1] (copy)")
    (folder / "chat_template.jinja").write_text(TEMPLATE + "\n")
    return folder


def resave(folder, names, encoding):
    for name in names:
        (folder / name).write_text((folder / name).read_text(), encoding, newline="\r\n")


async def reply(folder):
    async with Engine(folder) as engine:
        stream = engine.chat([{"role": "user", "content": "hi"}], seed=1, max_tokens=9)
        return [chunk async for chunk in stream]


async def test_crlf_and_a_byte_order_mark_change_nothing(tiny, folder):
    resave(folder, TOKENIZER, "utf-8")
    resave(folder, CONFIGS, "utf-8-sig")
    assert await reply(folder) == await reply(tiny())


@pytest.mark.parametrize(
    ("name", "encoding", "cause"),
    [
        *((name, "utf-8-sig", "byte-order mark") for name in TOKENIZER),
        *((name, "utf-16", "not UTF-8") for name in [*TOKENIZER, CONFIGS[2]]),
    ],
)
def test_what_cannot_be_read_is_named_with_its_cause(folder, name, encoding, cause):
    resave(folder, [name], encoding)
    with pytest.raises(StartupError, match=f"{name} .*{cause}"):
        Engine(folder)
