"""Fits large numbers in a schema to llguidance, which reads them as 64-bit floats.

Above 2**53 a float can't hold every integer, so a bound that was simply rounded could let in a
number beyond it.
"""

import math
from fractions import Fraction

from tailrace.service.text.conversation import Schema

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")

_SAFE = 10**15  # Nothing up to this size needs care.
_LARGEST = 2**63 - 1024  # The last float that llguidance can turn into a 64-bit integer.
_NEEDS_BOTH_ENDS = 10**18  # llguidance would end an open range at the next power of ten.


def narrow_bounds(schema: Schema) -> bool:
    """Moves large bounds inwards to exact values. Returns False if that leaves no number."""
    given = {key: schema[key] for key in BOUNDS if type(schema.get(key)) in (int, float)}
    if not any(abs(bound) > _SAFE for bound in given.values()):
        return True
    ends = []
    for sign, (inclusive, exclusive) in ((1, BOUNDS[:2]), (-1, BOUNDS[2:])):
        # A maximum is handled as the minimum of the negated numbers.
        bounds = [
            # In draft 4, the exclusive keyword is a flag on the inclusive one.
            (sign * given[key], key == exclusive or schema.get(exclusive) is True)
            for key in (inclusive, exclusive)
            if key in given
        ]
        least, excluded = max(bounds, default=(-math.inf, False))
        if least > _LARGEST:
            return False
        if bounds and abs(least) > _SAFE:
            least = _first_from(max(least, -_LARGEST), excluded, schema.get("type") == "integer")
            schema.pop(exclusive, None)
            schema[inclusive] = sign * least
        ends.append(least)
    low, high = ends[0], -ends[1]
    if low >= _NEEDS_BOTH_ENDS:
        schema.setdefault("maximum", _LARGEST)
    if high <= -_NEEDS_BOTH_ENDS:
        schema.setdefault("minimum", -_LARGEST)
    return bool(max(low, -_LARGEST) <= min(high, _LARGEST))


def _first_from(least: float, excluded: bool, integer: bool) -> int:
    """The first integer from `least` upwards that llguidance writes without falling below it."""
    value = float(math.ceil(least))
    while True:
        # A bound on any other number is written with its shortest digits, padded with zeros.
        written = min(Fraction(value), Fraction(value if integer else repr(value)))
        if written > least or (written == least and not excluded):
            return int(value)
        value = max(value + 1, math.nextafter(value, math.inf))


def is_exact(value: object) -> bool:
    """Whether llguidance would write every integer in a constant as it is."""
    if isinstance(value, dict | list):
        return all(map(is_exact, value.values() if isinstance(value, dict) else value))
    if not isinstance(value, int) or abs(value) <= _SAFE:
        return True
    if abs(value) <= _LARGEST:
        return float(value) == value
    return abs(value) < 10**308 and Fraction(repr(float(value))) == value


def has_small_divisor(schema: Schema) -> bool:
    """Whether llguidance can follow `multipleOf`. If not, it may never return.

    It keeps remainders in 32 bits, and searches all of them if a bound is not itself a multiple.
    """
    divisor, *bounds = (
        Fraction(repr(value)) if type(value := schema.get(key)) in (int, float) else Fraction(0)
        for key in ("multipleOf", *BOUNDS)
    )
    digits = abs(divisor.numerator)
    return digits <= 10**5 or (digits < 2**32 // 10 and not any(b % divisor for b in bounds))
