"""Schemas that pydantic and zod generate from everyday types serve as tools that aren't strict."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import re
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from tailrace.service.text.tokenizer import Tokenizer
from tailrace.service.text.tool_formats import DEEPSEEK_V4
from tests.support.walks import Walker, parsed_arguments


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "grün 🌲"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    good: bool = True


class Shark(BaseModel):
    kind: Literal["fish"] = "fish"
    water: Literal["salt"] = "salt"


class Carp(BaseModel):
    kind: Literal["fish"] = "fish"
    water: Literal["fresh"] = "fresh"


class Number(BaseModel):
    op: Literal["number"] = "number"


class Negation(BaseModel):
    op: Literal["minus"] = "minus"
    of: Annotated["Number | Negation", Field(discriminator="op", description="The operand")]


class Tree(BaseModel, extra="forbid"):
    name: str = Field(alias="$ref")
    parent: "Tree | None" = Field(None, description="Above", deprecated=True)


class Point(NamedTuple):
    x: float
    y: float = 0


@dataclasses.dataclass
class Keywords:
    pattern: str
    format: int
    properties: bool
    default: Literal[1, "one", None]


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Fish = Annotated[Shark | Carp, Field(discriminator="water")]
TYPES = {
    "path": Path,
    "file": pydantic.FilePath,
    "set": set[int],
    "frozenset of enums": frozenset[Colour],
    "tagged union": Pet,
    "optional tagged unions": list[Pet] | None,
    "nested tagged union": Annotated[Cat | Fish, Field(discriminator="kind")],
    "recursive tagged union": Negation,
    "plain union": Cat | Dog | str,
    "tree": Tree,
    "named tuple": Point,
    "fields named like keywords": Keywords,
    "datetime": datetime.datetime,
    "date": datetime.date,
    "time": datetime.time,
    "timedelta": datetime.timedelta,
    "uuid": uuid.UUID,
    "uuid4": pydantic.UUID4,
    "decimal": decimal.Decimal,
    "money": Annotated[decimal.Decimal, Field(max_digits=6, decimal_places=2, ge=0)],
    "fraction": fractions.Fraction,
    "complex": complex,
    "bytes": bytes,
    "base64": pydantic.Base64Str,
    "secret": pydantic.SecretStr,
    "url": pydantic.AnyUrl,
    "http url": pydantic.HttpUrl,
    "dsn": pydantic.PostgresDsn,
    "ipv4": ipaddress.IPv4Address,
    "network": pydantic.IPvAnyNetwork,
    "regex": re.Pattern,
    "json text": pydantic.Json[list[int]],
    "json value": pydantic.JsonValue,
    "byte size": pydantic.ByteSize,
    "any": Any,
    "enum": Colour,
    "tuple": tuple[int, str],
    "empty tuple": tuple[()],
    "deque": collections.deque[bool],
    "counter": collections.Counter[str],
    "dict": dict[str, list[float]],
    "dict by enum": dict[Colour, Cat],
    "dict by literal": dict[Literal["a", "b"], int],
    "dict by uuid": dict[uuid.UUID, int],
    "dict by date": dict[datetime.date, int],
    "dict by pattern": dict[Annotated[str, Field(pattern="^x-")], int],
    "dict that is not empty": Annotated[dict[str, int], Field(min_length=1, max_length=3)],
    "bounded list": Annotated[list[int], Field(min_length=2, max_length=4)],
    "word": Annotated[str, Field(pattern=r"\bid\b")],
    "code": Annotated[str, Field(pattern=r"^[A-Z]{2}-\d+$", max_length=6)],
    "positive": pydantic.PositiveFloat,
    "cents": Annotated[float, Field(multiple_of=0.5, ge=0, le=100)],
    "int64": Annotated[int, Field(ge=-(2**63), lt=2**63)],
    "uint64": Annotated[int, Field(ge=0, lt=2**64)],
    "nanoseconds": Annotated[int, Field(gt=17 * 10**17, lt=18 * 10**17)],
}
SCHEMAS = {
    f"pydantic {name}": pydantic.create_model("Arguments", value=(kind, ...)).model_json_schema()
    for name, kind in TYPES.items()
}
SCHEMAS["pydantic recursive root"] = Tree.model_json_schema()
SCHEMAS |= json.loads((Path(__file__).parent / "zod/schemas.json").read_text())

# What a grammar can't enforce. Everything else in these schemas must still hold.
SKIPPED = {
    "uniqueItems": ["pydantic set", "pydantic frozenset of enums", "zod3 set"],
    "pattern": [
        *("pydantic decimal", "pydantic money", "pydantic word", "zod3 password", "zod3 word"),
        *("zod4 password", "zod4 word", "zod4 duration", "zod4 emoji", "zod4 hostname"),
    ],
}
# Python's `re`, with which jsonschema checks patterns, reads these differently from JavaScript.
IN_PYTHON = {
    r"^[\w-.]+$": r"^[\w.-]+$",
    r"^(\p{Extended_Pictographic}|\p{Emoji_Component})+$": r"^[#*0-9\xa9-\U000e007f]+$",
}


@pytest.fixture(scope="module")
def walker(tiny):
    return Walker(Tokenizer(tiny()))


def check_pattern(validator, pattern, value, schema):
    check = jsonschema.Draft202012Validator.VALIDATORS["pattern"]
    return check(validator, IN_PYTHON.get(pattern, pattern), value, schema)


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_generated_schema_serves_and_binds_a_required_call(walker, name):
    schema = SCHEMAS[name]
    checks = {"pattern": check_pattern}
    checks |= {keyword: lambda *_: () for keyword, names in SKIPPED.items() if name in names}
    draft = jsonschema.validators.validator_for(schema)
    validator = jsonschema.validators.extend(draft, checks)(schema)
    for arguments in walker.arguments(schema, 4):
        validator.validate(arguments)
    for text in walker.texts(walker.call(schema, form=DEEPSEEK_V4), 3):
        validator.validate(parsed_arguments(text, schema, DEEPSEEK_V4))


@pytest.mark.parametrize("name", [name for name in TYPES if "tagged" in name or name == "path"])
def test_pydantic_reads_back_what_a_strict_schema_allows(walker, name):
    adapter = pydantic.TypeAdapter(TYPES[name])
    texts = walker.texts(walker.answer(adapter.json_schema()), 12)
    for text in texts:
        adapter.validate_json(text)
        jsonschema.validate(json.loads(text), adapter.json_schema())
    assert len(set(texts)) > 1
