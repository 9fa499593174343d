"""A model that has no chat template is checked, packed and served with the built-in one."""

from tests.support.apps import hosting
from tests.support.deepseek import save_v32
from tests.support.packages import run
from tests.support.tools import HISTORY, TOOLS, assert_valid


def test_a_package_of_deepseek_v32_calls_tools(tmp_path):
    model, package = save_v32(tmp_path / "model"), tmp_path / "package"
    assert run("pack", model, package).exit_code == 0
    assert not list(package.glob("*.jinja"))
    for folder in (model, package):
        checked = run("doctor", folder, TAILRACE_PORT="0", LD_LIBRARY_PATH=None)
        assert checked.exit_code == 0, checked.stdout
    with hosting(package) as (_, server):
        reply = server.openai.chat.completions.create(
            model="tiny",
            messages=HISTORY,
            tools=TOOLS,
            tool_choice="required",
            parallel_tool_calls=False,
            seed=1,
        )
    (call,) = reply.choices[0].message.tool_calls
    assert_valid(call.function.name, call.function.arguments)
