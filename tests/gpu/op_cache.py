"""Makes Triton's interpreter faster by resolving each operation's types once.

For every `a + b` or `tl.load(...)`, the interpreter runs the compiler's front end, which checks and
promotes types, broadcasts shapes, and then calls a builder that does the arithmetic in numpy. The
front end takes most of the time, yet it sees only types and constants. So it runs once for each
combination of those, on placeholders, and the builder calls that it made are replayed after that.
"""

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import interpreter_builder, interpreter_semantic

_READS_THE_GRID = {"create_get_program_id", "create_get_num_programs"}


class _Variable(str):
    """Stands for a value that only a running kernel has. It is that value's name in the replay."""


class _Recorder:
    """A builder that writes its calls down as Python. Calls on constants alone are made at once."""

    def __init__(self):
        self.lines, self.constants = [], {}

    def name(self, value):
        if isinstance(value, _Variable):
            return value
        if isinstance(value, list | tuple) and any(isinstance(x, _Variable) for x in value):
            raise NotImplementedError("a list of tensors")
        self.constants[name := f"constant{len(self.constants)}"] = value
        return name

    def __getattr__(self, attribute):
        method = getattr(interpreter_builder, attribute)
        if not callable(method):
            return method

        def record(*arguments):
            names = [self.name(argument) for argument in arguments]
            if attribute not in _READS_THE_GRID and _Variable not in map(type, names):
                return method(*arguments)
            result = _Variable(f"value{len(self.lines)}")
            self.lines.append(f"{result} = {self.name(method)}({', '.join(names)})")
            return result

        return record


def with_handle(like, handle):
    """A tensor of the same type as `like`, without the cost of `tl.tensor`'s constructor."""
    tensor = object.__new__(tl.tensor)
    tensor.__dict__ = {**like.__dict__, "handle": handle}
    return tensor


def _signature(x):
    """All that the front end can know of an argument. `repr` tells 1 from True, and 0 from -0.0."""
    kind = type(x)
    if kind is int or x is None:
        return x
    if kind is tl.constexpr:
        return kind, _signature(x.value)
    if kind is tl.tensor:
        return x.type.name
    if kind is slice:
        return kind, x.start, x.stop, x.step
    if kind in (tuple, list, tl.tuple):
        return kind, *map(_signature, x)
    return kind, repr(x)


def _record(operation, arguments, keywords):
    """A function with the effect of `operation` on any arguments of the same signature."""
    recorder = _Recorder()

    def placeholder(x, source):
        return with_handle(x, _Variable(f"{source}.handle")) if type(x) is tl.tensor else x

    try:
        result = operation(
            *(placeholder(x, f"arguments[{i}]") for i, x in enumerate(arguments)),
            **{key: placeholder(x, f"keywords[{key!r}]") for key, x in keywords.items()},
            _semantic=TritonSemantic(recorder),
        )
    except Exception:  # If the kernel is at fault, the interpreter raises this again.
        result = None
    nested = any(
        type(x) in (tuple, list, tl.tuple) and tl.tensor in map(type, x)
        for x in (*arguments, *keywords.values())
    )
    if nested or type(result) is not tl.tensor:
        return lambda given, named: operation(*given, **named, _semantic=interpreter_semantic)
    returned = f"return with_handle({recorder.name(result)}, {recorder.name(result.handle)})"
    scope = recorder.constants | {"with_handle": with_handle}
    exec("\n ".join(["def replay(arguments, keywords):", *recorder.lines, returned]), scope)
    return scope["replay"]


def cached(operation):
    """The interpreted form of one of the language's built-in functions or tensor methods."""
    replays, tensor = {}, tl.tensor

    def run(*arguments, _semantic=None, **keywords):
        if _semantic is not None:  # One built-in is calling another.
            return operation(*arguments, **keywords, _semantic=_semantic)
        key = tuple([x.type.name if type(x) is tensor else _signature(x) for x in arguments])
        if keywords:
            key = key, *keywords, *map(_signature, keywords.values())
        replay = replays.get(key)
        if replay is None:
            replay = replays[key] = _record(operation, arguments, keywords)
        return replay(arguments, keywords)

    return run
