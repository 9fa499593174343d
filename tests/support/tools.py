"""Tools, and small templates that treat them as each family's does."""

import json

from tailrace.service.text import tool_formats as forms

WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Zürich", 'a "}" b']}, "days": {"enum": [1, 2]}},
    "required": ["city", "days"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "!", "parameters": WEATHER},
    },
    {"type": "function", "function": {"name": "time"}},
]
MADE = [("weather", '{"city": "a \\"}\\" b", "days": 2}'), ("time", "{}")]
_A, _B = (given for _, given in MADE)


def _deepseek(text):
    return text.replace("[", "<\uff5ctool▁").replace("]", "\uff5c>")


# The two calls of MADE, as each family's models write them.
WRITTEN = {
    forms.HERMES: f'<tool_call>\n{{"name": "weather", "arguments": {_A}}}\n</tool_call>\n'
    f'<tool_call>\n{{"name": "time", "arguments": {_B}}}\n</tool_call>',
    forms.LLAMA: f'<|python_tag|>{{"name": "weather", "parameters": {_A}}}; '
    f'{{"name": "time", "parameters": {_B}}}',
    forms.GRANITE: f'<|tool_call|>[{{"name": "weather", "arguments": {_A}}}, '
    f'{{"name": "time", "arguments": {_B}}}]',
    forms.DEEPSEEK_V3: _deepseek(
        f"[calls▁begin][call▁begin]function[sep]weather\n```json\n{_A}\n```[call▁end]\n"
        f"[call▁begin]function[sep]time\n```json\n{_B}\n```[call▁end][calls▁end]"
    ),
    forms.DEEPSEEK_V31: _deepseek(
        f"[calls▁begin][call▁begin]weather[sep]{_A}[call▁end]"
        f"[call▁begin]time[sep]{_B}[call▁end][calls▁end]"
    ),
    # Under a grammar.
    forms.GLM_45: f"<tool_call>weather\n{_A}\n</tool_call>\n<tool_call>time\n{_B}\n</tool_call>",
    forms.GLM_47: f"<tool_call>weather\n{_A}</tool_call><tool_call>time\n{_B}</tool_call>",
    forms.QWEN3_CODER: f"<tool_call>\n<function=weather>\n{_A}\n</function>\n</tool_call>\n"
    f"<tool_call>\n<function=time>\n{_B}\n</function>\n</tool_call>",
}
# The same calls where no grammar applies.
TAGGED = {
    forms.GLM_45: '<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>a "}" b</arg_value>\n'
    "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n"
    "<tool_call>time\n</tool_call>",
    forms.GLM_47: '<tool_call>weather<arg_key>city</arg_key><arg_value>a "}" b</arg_value>'
    "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call><tool_call>time</tool_call>",
    forms.QWEN3_CODER: '<tool_call>\n<function=weather>\n<parameter=city>\na "}" b\n</parameter>\n'
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=time>\n</function>\n</tool_call>",
}


def template(listing="", call=""):
    return (
        f"{listing}{{% for m in messages %}}<|turn|>{{{{ m.role }}}}\n{{{{ m.content }}}}"
        f"{{% for c in m.tool_calls %}}{call}{{% endfor %}}</s>{{% endfor %}}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{{ '<think>' if ponder }}{% endif %}"
    )


_LISTING = "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}"
_NAME, _GIVEN = "{{ c.function.name }}", "{{ '' + c.function.arguments }}"
_OBJECT = "{{ c.function.arguments | tojson }}"
_ONE_CALL = "{{ raise_exception('one call at a time') if loop.length > 1 }}"


def _tagged(head, argument, tail):
    each = argument.replace("KEY", "{{ key }}").replace("VALUE", "{{ value }}")
    loop = f"{{% for key, value in c.function.arguments.items() %}}{each}{{% endfor %}}"
    return template(_LISTING, f"{head.replace('NAME', _NAME)}{loop}{tail}")


TEMPLATES = {
    forms.HERMES: template(_LISTING, f"<tool_call>{_NAME} {_OBJECT}"),
    forms.LLAMA: template(_LISTING, f"{_ONE_CALL}<|python_tag|>{_NAME} {_OBJECT}"),
    forms.GRANITE: template(_LISTING + "{{ 'Use <|tool_call|>' if tools }}"),  # Writes no calls.
    # These list no tools, and take arguments as text.
    forms.DEEPSEEK_V3: template(call=_deepseek("[calls▁begin]") + f"{_NAME}```json {_GIVEN}"),
    forms.DEEPSEEK_V31: template(call=_deepseek("[calls▁begin]") + f"{_NAME} {_GIVEN}"),
    forms.GLM_45: _tagged(
        "\n\n<tool_call>NAME\n",
        "<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n",
        "</tool_call>",
    ),
    forms.GLM_47: _tagged(
        "<tool_call>NAME", "<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>", "</tool_call>"
    ),
    forms.QWEN3_CODER: _tagged(
        "\n\n<tool_call>\n<function=NAME>\n",
        "<parameter=KEY>\nVALUE\n</parameter>\n",
        "</function>\n</tool_call>",
    ),
}

HISTORY = [
    {"role": "user", "content": "Rain?"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": name, "type": "function", "function": {"name": name, "arguments": given}}
            for name, given in MADE
        ],
    },
    {"role": "tool", "tool_call_id": "weather", "content": "dry"},
    {"role": "tool", "tool_call_id": "time", "content": "noon"},
]


def assert_valid(name, arguments):
    given = json.loads(arguments)
    if name == "time":
        assert given == {}
    else:
        assert (name, list(given)) == ("weather", ["city", "days"])
        assert all(given[key] in WEATHER["properties"][key]["enum"] for key in given)
