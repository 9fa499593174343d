"""Small chat templates, each with the habits of some published ones."""

from tests.support.checkpoints import TEMPLATE
from tests.support.tools import HARMONY_TEMPLATE, TEMPLATES

_OPEN = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
_TOOLS = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}</s>{% endif %}"
_CALLS = (
    "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }} "
    "{{ c.function.arguments | tojson }}</tool_call>{% endfor %}"
)
_PARTS = "{% for part in m.content %}{{ part.text }}{% endfor %}"


def _style(body, before="", only="true", after=_OPEN):
    turn = f"<|turn|>{{{{ m.role }}}}\n{body}</s>"
    loop = f"{{% for m in messages %}}{{% if {only} %}}{turn}{{% endif %}}{{% endfor %}}"
    return before + loop + after


def _refuse(condition, words):
    return f"{{{{ raise_exception('{words}') if {condition} }}}}"


_TEXT = "{{ m.content }}"
_FIRST_SYSTEM = "{% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}"
_LAST_USER = (
    "{% set ns = namespace(last=-1) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set ns.last = loop.index0 %}{% endif %}{% endfor %}"
)

STYLES = {
    "any role": TEMPLATE,
    "only a first system message": _style(_TEXT, _FIRST_SYSTEM, "m.role != 'system'"),
    "only the last system message": _style(
        _TEXT,
        "{{ messages | selectattr('role', '==', 'system') | map(attribute='content') "
        "| list | last }}",
        "m.role != 'system'",
    ),
    "drops system messages": _style(_TEXT, only="m.role in ('user', 'assistant')"),
    "strict alternation": _style(
        _refuse("(m.role == 'user') != (loop.index0 % 2 == 0)", "roles must alternate")
        + _refuse("m.role == 'system'", "no system role")
        + "{{ m.content | trim }}"
    ),
    "system only at the start": _style(
        _refuse("m.role == 'system' and not loop.first", "too late") + _TEXT + _CALLS, _TOOLS
    ),
    "another name for the tool role": _style(
        _TEXT + "{{ '<|tool_call|>' if m.role == 'assistant_tool_call' }}",
        _TOOLS,
        "m.role in ('system', 'user', 'assistant', 'tool_response')",
    ),
    "no tool role": _style(_TEXT + _CALLS, _TOOLS, "m.role != 'tool'"),
    "one call and no text beside it": _style(
        _refuse("m.tool_calls and m.tool_calls | length > 1", "one call at a time")
        + "{% if m.tool_calls %}<|python_tag|>{{ m.tool_calls[0].function | tojson }}"
        "{% else %}{{ m.content | trim }}{% endif %}",
        _TOOLS,
    ),
    "checks call ids": _style(
        _refuse("m.role == 'tool' and m.tool_call_id | length != 9", "an id has nine letters")
        + _TEXT
        + _CALLS,
        _TOOLS,
    ),
    "skips arguments that are no object": _style(
        _TEXT + "{% for c in m.tool_calls %}<tool_call><function={{ c.function.name }}>"
        "{% if c.function.arguments is mapping %}{% for k, v in c.function.arguments.items() %}"
        "<{{ k }}>{{ v }}{% endfor %}{% endif %}{% endfor %}",
        _TOOLS,
    ),
    "keeps only this turn's thoughts": _style(
        "{% if m.reasoning_content and loop.index0 > ns.last %}<think>{{ m.reasoning_content }}"
        "</think>{% endif %}{{ m.content.split('</think>')[-1] if m.content is string }}" + _CALLS,
        _TOOLS + _LAST_USER,
    ),
    "takes thoughts out of the text": _style(
        "{% set parts = m.content.split('</think>') if m.role == 'assistant' else [m.content] %}"
        "{% set thought = m.reasoning_content or parts[:-1] | join | replace('<think>', '') %}"
        "{% if m.role == 'assistant' %} <think>{{ thought if loop.index0 > ns.last }}"
        "</think>{% endif %}{{ parts[-1] }}",
        _LAST_USER,
        after=_OPEN + "{{ ' <think></think>' if enable_thinking is false }}",
    ),
    "cuts all thoughts": _style("{{ m.content.split('</think>')[-1] }}", after=_OPEN + "<think>\n"),
    "calls thoughts thinking": _style("{{ m.thinking }}|{{ m.content }}"),
    "writes names": _style("{{ m.name }}:{{ m.content }}"),
    "joins parts itself": _style(
        f"{{% if m.content is string %}}{_TEXT}{{% else %}}{_PARTS}{{% endif %}}"
    ),
    "reads only the first part": _style(
        "{{ m.content if m.content is string else m.content[0].text }}"
    ),
    "reads only parts": _style(_PARTS),
    "deletes a word": _style("{{ m.content.replace('/think', '') }}"),
    "harmony": HARMONY_TEMPLATE,
    **{form.name: source for form, source in TEMPLATES.items()},
}
