"""Writes the Lark rules of a JSON object whose keys come in any order.

A rule's parameter holds what has been written: a bit for each key, as far as its 64 bits go.
"""

from collections.abc import Sequence
from typing import NamedTuple

MAX_KEYS = 4096

_BITS = 64
_COUNTER_BITS = 13
_MAX_COUNT = 2**_COUNTER_BITS - 1


class Punctuation(NamedTuple):
    """An object's fixed text, as Lark. A call's arguments may have other than JSON's."""

    opening: str = '"{"'
    colon: str = '": "'
    comma: str = '", "'
    closing: str = '"}"'


_JSON = Punctuation()


def members_rules(
    name: str,
    members: Sequence[tuple[str, str]],
    required_count: int,
    other: str | None,
    least: int,
    most: int | None,
    punctuation: Punctuation = _JSON,
) -> list[str]:
    """Rules that define `name`, an object of `least` to `most` keys.

    `members` has each listed key and its value, the required ones first, and `other` is any member
    that is not listed. If the required keys outnumber the bits, they keep their order, which loses
    none of them. An optional key that gets no bit is never masked, so it can come twice.
    """
    opening, colon, comma, closing = punctuation
    required, optional = members[:required_count], members[required_count:]
    member, after, count = f"{name}_member", f"{name}_after", f"{name}_count"
    if least - required_count > _MAX_COUNT:
        raise ValueError(f"minProperties is {least}, and the most is {_MAX_COUNT}")
    has_most = most is not None and most - required_count < _MAX_COUNT
    is_counted = has_most or least > required_count
    bit_count = _BITS - _COUNTER_BITS * is_counted
    counter = f"[{bit_count}:{_BITS}]"  # of the keys that are not required
    has_room = f"lt({counter}, {(most or 0) - required_count})" if has_most else "true"
    after_optional = count if is_counted else after

    if required_count > bit_count:
        first_bit, place = _COUNTER_BITS, f"[0:{_COUNTER_BITS}]"
        steps = [f"incr({place}) %if eq({place}, {index})" for index in range(required_count)]
        has_required = f"eq({place}, {required_count})"
    else:
        first_bit = required_count
        steps = [f"set_bit({bit}) %if bit_clear({bit})" for bit in range(required_count)]
        has_required = f"is_ones([0:{required_count}])" if required else "true"
    options = [
        f"{key} {colon} {value} {after}::{step}"
        for (key, value), step in zip(required, steps, strict=True)
    ]
    tracked = optional[: bit_count - first_bit]
    options += [
        f"{key} {colon} {value} {after_optional}::set_bit({bit})"
        f" %if and(bit_clear({bit}), {has_room})"
        for bit, (key, value) in enumerate(tracked, first_bit)
    ]

    rules = []
    untracked = [f"{key} {colon} {value}" for key, value in optional[len(tracked) :]]
    if free := untracked + ([other] if other else []):
        rules.append(f"{name}_free: {' | '.join(free)}")
        options.append(f"{name}_free {after_optional}::_ %if {has_room}")
        can_go_on = has_room
    else:
        is_left = (
            f"not(is_ones([{first_bit}:{first_bit + len(tracked)}]))" if tracked else "not(true)"
        )
        can_go_on = f"and({has_room}, {is_left})"
    is_whole = has_required
    if is_counted:
        # Without a condition, llguidance would inline this rule and lose the bit that was set.
        rules.append(f"{count}::_: {after}::incr({counter}) %if ge(_, 0)")
        is_whole = f"and({has_required}, ge({counter}, {max(least - required_count, 0)}))"
    empty = "" if required or least else f" | {closing}"
    return [
        f"{name}: {opening} ({member}::0{empty})",
        f"{member}::_: {' | '.join(options)}",
        f"{after}::_: {comma} {member}::_ %if or(not({has_required}), {can_go_on})"
        f" | {closing} %if {is_whole}",
        *rules,
    ]
