"""Writes the Lark terminal of a JSON number: in a range, and with an end to its digits."""

import math
import sys
from decimal import Decimal
from typing import NamedTuple

_WHOLE_DIGITS = 19  # of a 64-bit integer
_FRACTION_DIGITS = 22  # a double's 17, after the five zeros that printers allow before an exponent
_LEAST_EXPONENT, _GREATEST_EXPONENT = -324, 308
_GREATEST_MANTISSA = Decimal(repr(sys.float_info.max)).scaleb(-_GREATEST_EXPONENT)


class Bound(NamedTuple):
    value: Decimal
    is_open: bool = False

    def negated(self) -> "Bound":
        return Bound(self.value.copy_negate(), self.is_open)


_ZERO = Bound(Decimal(0))


def number_terminal(low: Bound | None, high: Bound | None, *, is_integer: bool) -> str | None:
    """None if no number is in the range."""
    if is_integer:
        low = low and Bound(Decimal(_least_integer(low)))
        high = high and Bound(Decimal(-_least_integer(high.negated())))
    else:
        low, high = low and _least_double(low), high and _least_double(high.negated()).negated()
    sides = []
    for sign, least, most in (
        ("", low, high),
        ('"-" ', high and high.negated(), low and low.negated()),
    ):
        least = least if least and least.value >= 0 else _ZERO
        is_only_minus_zero = sign and most and most.value == 0
        if not (is_only_minus_zero or _is_empty(least, most)):
            forms = [_plain(least, most, is_integer=is_integer)]
            forms += [] if is_integer else _with_exponent(least, most)
            sides += [f"{sign}({form})" for form in forms]
    return " | ".join(sides) or None


def _least_integer(low: Bound) -> int:
    whole = int(low.value)
    return whole + (whole < low.value or (whole == low.value and low.is_open))


def _least_double(low: Bound) -> Bound:
    """A numeral just inside an open bound is read back as the bound: 0.99999999999999999 is 1."""
    if not (low.is_open and low.value):
        return low
    return Bound(Decimal(repr(math.nextafter(low.value, math.inf))))


def _is_empty(low: Bound, high: Bound | None) -> bool:
    if high is None or low.value < high.value:
        return False
    return low.value > high.value or low.is_open or high.is_open


def _plain(low: Bound, high: Bound | None, *, is_integer: bool) -> str:
    """Without sign or exponent. A bound that needs more digits than usual gets them."""
    parts = [_digits(bound.value) for bound in (low, high) if bound]
    whole = max(_WHOLE_DIGITS, len(parts[0][0]) + 1, len(parts[-1][0]))
    places = max(_FRACTION_DIGITS, *(len(fraction) + 1 for _, fraction in parts))
    fraction = "" if is_integer else rf"(\.[0-9]{{1,{places}}})?"
    terms = [f"/(0|[1-9][0-9]{{0,{whole - 1}}}){fraction}/"]
    if low != _ZERO:
        terms.append(_above(low.value, or_equal=not low.is_open))
    if high:
        terms.append("~" + _above(high.value, or_equal=high.is_open))
    return " & ".join(terms)


def _with_exponent(low: Bound, high: Bound | None) -> list[str]:
    """For each power of ten whose whole decade is in the range."""
    mantissa = rf"/[1-9](\.[0-9]{{1,{_FRACTION_DIGITS}}})?/"
    if low.value:
        least = low.value.adjusted()
        least += low.is_open or low.value > Decimal(1).scaleb(least)
    else:
        least = _LEAST_EXPONENT + low.is_open
    most = _GREATEST_EXPONENT - 1
    if high and high.value < sys.float_info.max:
        if _is_empty(Bound(Decimal(1)), high):
            return []
        # Or a model that began with too great a digit would be left only a negative exponent.
        mantissa += " & ~" + _above(high.value, or_equal=high.is_open)
        most = high.value.adjusted() - 1
    forms = [f"({mantissa}) {_exponent(least, most)}"] if least <= most else []
    if high is None and least <= _GREATEST_EXPONENT:
        greatest = f"{mantissa} & ~{_above(_GREATEST_MANTISSA, or_equal=False)}"
        forms.append(f"({greatest}) {_exponent(_GREATEST_EXPONENT, _GREATEST_EXPONENT)}")
    if high is None and low == _ZERO:
        any_mantissa = _plain(_ZERO, None, is_integer=False)
        forms.append(f"{any_mantissa} {_exponent(least, _GREATEST_EXPONENT - _WHOLE_DIGITS)}")
    return forms


def _exponent(least: int, most: int) -> str:
    sides = [
        f"/[eE]{sign}0{{0,2}}/ "
        f"({_plain(Bound(Decimal(max(low, 0))), Bound(Decimal(high)), is_integer=True)})"
        for sign, low, high in ((r"\+?", least, most), ("-", -most, -least))
        if high >= 0
    ]
    return f"({' | '.join(sides)})"


def _above(value: Decimal, *, or_equal: bool) -> str:
    """Of the numerals without sign, exponent or leading zero, it matches those above `value`."""
    whole, fraction = _digits(value)
    head, tail = whole.rstrip("0") or whole, fraction.lstrip("0")
    zeros, leading = len(whole) - len(head), len(fraction) - len(tail)
    wholes = [f"/[0-9]{{{len(whole) + 1},}}/"]
    wholes += [f"/{start}[0-9]{{{len(whole) - n}}}/" for n, start in _greater_starts(head)]
    # Runs of zeros take one step, since a bound such as 1e308 has hundreds.
    wholes += [f"/{head}/ (/[0-9]{{{zeros}}}/ & ~/0*/)"] if zeros else []
    fractions = [f"0{{{leading}}}{start}" for _, start in _greater_starts(tail)]
    fractions += [f"0{{0,{leading - 1}}}[1-9]"] if leading else []
    fractions.append(fraction if or_equal else f"{fraction}0*[1-9]")
    optional = "?" if or_equal and not fraction else ""
    same_whole = rf"/{whole}(\.({'|'.join(fractions)})[0-9]*){optional}/"
    return rf"(({' | '.join(wholes)}) /(\.[0-9]+)?/ | {same_whole})"


def _greater_starts(digits: str) -> list[tuple[int, str]]:
    """Each way to first differ from `digits` by a greater digit: its length, and its pattern."""
    return [
        (index + 1, f"{digits[:index]}[{int(digit) + 1}-9]")
        for index, digit in enumerate(digits)
        if digit != "9"
    ]


def _digits(value: Decimal) -> tuple[str, str]:
    whole, _, fraction = f"{value.copy_abs():f}".partition(".")
    return whole, fraction.rstrip("0")
