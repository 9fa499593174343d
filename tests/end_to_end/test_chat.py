"""`tailrace chat` against a real server."""

import re
import socket

import pytest
from click.testing import CliRunner

from tailrace.service.cli.main import main


def chat(url, typed, *flags):
    return CliRunner().invoke(main, ["chat", "--url", url, *flags], input=typed)


@pytest.mark.parametrize("suffix", ["", "/v1/"])
def test_it_streams_each_turn_with_the_history_and_shows_the_rate(server, suffix):
    flags = ["--temperature", "0", "--max-tokens", "60", "--system", "Be brief."]
    done = chat(server.url + suffix, "héllo\r\n\nmore\n", *flags)
    messages, expected = [{"role": "system", "content": "Be brief."}], ""
    for question in ("héllo", "more"):
        messages.append({"role": "user", "content": question})
        reply = server.openai.chat.completions.create(
            model="tiny", messages=messages, temperature=0, max_tokens=60
        )
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        expected += reply.choices[0].message.content + "\n"
    printable = "".join(c for c in expected if c in "\n\t" or not (c < " " or "\x7f" <= c < "\xa0"))
    assert (done.exit_code, done.stdout) == (0, printable)
    assert printable != expected, "the replies should hold a control character"
    assert len(re.findall(r"\d+ tokens, first after [\d.]+ s, [\d.]+ tokens/s", done.stderr)) == 2


def test_a_refusal_or_no_server_is_one_line(server):
    refused = chat(server.url, "hi\n", "--temperature", "-1")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        absent = chat(f"127.0.0.1:{unused.getsockname()[1]}", "hi\n")
    for done, words in ((refused, "400: .*temperature"), (absent, "Connection refused")):
        assert done.exit_code == 1
        assert re.fullmatch(f"Error: .*{words}.*\n", done.stderr)
