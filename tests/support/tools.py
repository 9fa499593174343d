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
_LIST = f'[{{"name": "weather", "arguments": {_A}}}, {{"name": "time", "arguments": {_B}}}]'


def _deepseek(text):
    return text.replace("[", "<\uff5ctool▁").replace("]", "\uff5c>")


def dsml(text):
    return text.replace("@", "\uff5cDSML\uff5c")


def _in_dsml(weather, time):
    calls = (
        f'<@invoke name="weather">\n{weather}</@invoke>\n<@invoke name="time">\n{time}</@invoke>'
    )
    return {
        form: dsml(f"<@{block}>\n{calls}\n</@{block}>")
        for form, block in (
            (forms.DEEPSEEK_V32, "function_calls"),
            (forms.DEEPSEEK_V4, "tool_calls"),
        )
    }


_PARAMETERS = (
    '<@parameter name="city" string="true">a "}" b</@parameter>\n'
    '<@parameter name="days" string="false">2</@parameter>\n'
)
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
    forms.NEMOTRON: f"<TOOLCALL>{_LIST}</TOOLCALL>",
    forms.PHI4_MINI: f"<|tool_call|>{_LIST}<|/tool_call|>",
    forms.MISTRAL_LIST: f"[TOOL_CALLS]{_LIST}",
    forms.MISTRAL: f"[TOOL_CALLS]weather[ARGS]{_A}[TOOL_CALLS]time[ARGS]{_B}",
    forms.KIMI_K2: "<|tool_calls_section_begin|>"
    f"<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{_A}<|tool_call_end|>"
    f"<|tool_call_begin|>functions.time:1<|tool_call_argument_begin|>{_B}<|tool_call_end|>"
    "<|tool_calls_section_end|>",
    # Under a grammar.
    forms.MINIMAX_M2: f'<minimax:tool_call>\n<invoke name="weather">\n{_A}\n</invoke>\n'
    f'<invoke name="time">\n{_B}\n</invoke>\n</minimax:tool_call>',
    forms.OLMO3: f"<function_calls>weather(**{_A})\ntime(**{_B})</function_calls>",
    forms.LFM2: f"<|tool_call_start|>[weather(**{_A}), time(**{_B})]<|tool_call_end|>",
    forms.GEMMA4: f"<|tool_call>call:weather{_A}<tool_call|><|tool_call>call:time{_B}<tool_call|>",
    forms.GLM_45: f"<tool_call>weather\n{_A}\n</tool_call>\n<tool_call>time\n{_B}\n</tool_call>",
    forms.GLM_47: f"<tool_call>weather\n{_A}</tool_call><tool_call>time\n{_B}</tool_call>",
    forms.QWEN3_CODER: f"<tool_call>\n<function=weather>\n{_A}\n</function>\n</tool_call>\n"
    f"<tool_call>\n<function=time>\n{_B}\n</function>\n</tool_call>",
    # Under a grammar, if the schema can't be split into parameters.
    **_in_dsml(f"{_A}\n", f"{_B}\n"),
}
# The same calls where no grammar applies.
NATIVE = {
    forms.GLM_45: '<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>a "}" b</arg_value>\n'
    "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n"
    "<tool_call>time\n</tool_call>",
    forms.GLM_47: '<tool_call>weather<arg_key>city</arg_key><arg_value>a "}" b</arg_value>'
    "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call><tool_call>time</tool_call>",
    forms.QWEN3_CODER: '<tool_call>\n<function=weather>\n<parameter=city>\na "}" b\n</parameter>\n'
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=time>\n</function>\n</tool_call>",
    forms.MINIMAX_M2: '<minimax:tool_call>\n<invoke name="weather">\n'
    '<parameter name="city">a "}" b</parameter>\n<parameter name="days">2</parameter>\n</invoke>\n'
    '<invoke name="time">\n</invoke>\n</minimax:tool_call>',
    forms.OLMO3: '<function_calls>weather(city="a \\"}\\" b", days=2)\ntime()</function_calls>',
    forms.LFM2: "<|tool_call_start|>[weather(city='a \"}\" b', days=2), time()]<|tool_call_end|>",
    forms.GEMMA4: '<|tool_call>call:weather{city:<|"|>a "}" b<|"|>,days:2}<tool_call|>'
    "<|tool_call>call:time{}<tool_call|>",
    **_in_dsml(_PARAMETERS, ""),
}


def bound(form, count=2):
    """The first `count` calls of MADE, as they are written under a grammar."""
    if not form.inner_token:
        return form.write(MADE[:count])
    return NATIVE[form] if count == 2 else form.write([("weather", dsml(_PARAMETERS).rstrip())])


def with_days(calls, days):
    return calls.replace(": 2", f": {days}").replace(">2<", f">{days}<")


def template(listing="", call="", think="<think>"):
    return (
        f"{listing}{{% for m in messages %}}<|turn|>{{{{ m.role }}}}\n{{{{ m.content }}}}"
        f"{{% for c in m.tool_calls %}}{call}{{% endfor %}}</s>{{% endfor %}}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{{ 'THINK' if ponder }}{% endif %}"
    ).replace("'THINK'", repr(think))


_LISTING = "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}"
_NAME, _GIVEN = "{{ c.function.name }}", "{{ '' + c.function.arguments }}"
_OBJECT = "{{ c.function.arguments | tojson }}"
_ONE_CALL = "{{ raise_exception('one call at a time') if loop.length > 1 }}"


def _first(text):
    return f"{{% if loop.first %}}{text}{{% endif %}}"


def _last(text, otherwise=""):
    return f"{{% if loop.last %}}{text}{{% else %}}{otherwise}{{% endif %}}"


def _from_system(key, wrapped):
    """Phi-4-mini and OLMo 3 Think read the tools from the system message, and write no calls."""
    given = f"messages[0].{key}"
    listing = wrapped.format(f"{{{{ {given} }}}}")
    return template(f"{{% if {given} %}}{listing}{{% endif %}}")


def _tagged(head, argument, tail, think="<think>"):
    each = argument.replace("KEY", "{{ key }}").replace("VALUE", "{{ value }}")
    loop = f"{{% for key, value in c.function.arguments.items() %}}{each}{{% endfor %}}"
    return template(_LISTING, f"{head.replace('NAME', _NAME)}{loop}{tail}", think)


def _dsml_template(block):
    return _tagged(
        dsml(_first(f"<@{block}>{{{{ '\n' }}}}") + '<@invoke name="NAME">\n'),
        dsml(
            '<@parameter name="KEY" string="{{ (value is string) | tojson }}">VALUE</@parameter>\n'
        ),
        dsml("</@invoke>\n" + _last(f"</@{block}>")),
    )


TEMPLATES = {
    forms.DEEPSEEK_V32: _dsml_template("function_calls"),
    forms.DEEPSEEK_V4: _dsml_template("tool_calls"),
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
    forms.NEMOTRON: template(_LISTING, f"<TOOLCALL>{_NAME} {_OBJECT}"),
    forms.PHI4_MINI: _from_system("tools", "<|tool|>{}<|/tool|>"),
    forms.MISTRAL_LIST: template(_LISTING, f"[TOOL_CALLS]{_NAME} {_OBJECT} {{{{ c.id }}}}"),
    forms.MISTRAL: template(_LISTING, f"[TOOL_CALLS]{_NAME}[ARGS]{_OBJECT}", "[THINK]"),
    forms.KIMI_K2: template(
        _LISTING, f"<|tool_calls_section_begin|>{{{{ c.id }}}}{_NAME}{_OBJECT}"
    ),
    forms.MINIMAX_M2: _tagged(
        _first("<minimax:tool_call>{{ '\n' }}") + '<invoke name="NAME">\n',
        '<parameter name="KEY">VALUE</parameter>\n',
        "</invoke>\n" + _last("</minimax:tool_call>{# <response></response> #}"),
    ),
    forms.OLMO3: _from_system("functions", "<functions>{}</functions>") + "{# <function_calls> #}",
    forms.LFM2: _tagged(
        _first("<|tool_call_start|>[") + "NAME(",
        "KEY={{ \"'%s'\" % value if value is string else value }}" + _last("", ", "),
        ")" + _last("]<|tool_call_end|>", ", "),
    ),
    forms.GEMMA4: _tagged(
        "<|tool_call>call:NAME{{ '{' }}",
        "KEY:{{ '<|\"|>%s<|\"|>' % value if value is string else value }}" + _last("", ","),
        "}<tool_call|>",
        "<|channel>thought",
    ),
}
# It has gpt-oss's habits: one call in a turn, no text beside it, and a description for every tool.
HARMONY_TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
    "{% set ns = namespace(called='') %}{% for m in messages %}"
    "{{ raise_exception('a header') if '<|channel|>' in m.content }}"
    "{{ raise_exception('text and thoughts') if m.tool_calls and m.content and m.thinking }}"
    "{% if m.thinking and (m.tool_calls or loop.last) %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set c = m.tool_calls[0] %}{% set ns.called = c.function.name %}"
    f"<|start|>assistant to=functions.{_NAME}<|channel|>commentary<|message|>{_OBJECT}<|call|>"
    "{% else %}<|start|>{{ ns.called if m.role == 'tool' else m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)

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
