"""The Lark for arguments that are written one by one, and not as a JSON object."""

from collections.abc import Callable
from typing import NamedTuple

from ropeway.chat.formats.grammar import Grammar, literal
from ropeway.chat.formats.parameters import Option, Parameters, listed_values, properties, required
from ropeway.core.errors import refusal
from ropeway.text.grammar.json_keys import MAX_KEYS, Punctuation, members_rules

# These say something of an object's keys that only JSON's rules enforce, if any do.
_OF_KEYS = {"patternProperties", "propertyNames", "minProperties", "maxProperties", "enum", "const"}
_OF_KEYS |= {"dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"}
_OF_KEYS |= {"allOf", "not", "if"}
_CONSTANTS = ((True, "boolean"), (False, "boolean"), (None, "null"))


class Syntax(NamedTuple):
    """The text around an object's members."""

    opening: str
    before_key: str
    after_key: str
    separator: str
    closing: str


class ArgumentRules:
    """Writes one function's rules. Its methods return expressions."""

    def __init__(self, grammar: Grammar, parameters: Parameters) -> None:
        self._grammar = grammar
        self._parameters = parameters

    def arguments(self, syntax: Syntax, value: Callable[[object], str]) -> str:
        """`value` gives the expression for a schema, or none if nothing fits it."""
        function = self._parameters.function
        objects = self._parameters.objects or [{}]
        unenforced = sorted(word for option in objects for word in _OF_KEYS.intersection(option))
        if unenforced and function.get("strict"):
            raise refusal(
                "tools",
                f"has a strict function, {function['name'][:80]!r}, whose `{unenforced[0]}` can't "
                "be enforced in this model's format of calls",
            )
        return f"({' | '.join(self.members(option, syntax, value) for option in objects)})"

    def members(self, option: Option, syntax: Syntax, value: Callable[[object], str]) -> str:
        """Keys come in any order. None is unlisted, unless the schema says that it may be."""
        opening, before, after, separator, closing = (text and literal(text) for text in syntax)
        others = option.get("additionalProperties", "properties" not in option)
        listed, needed = properties(option), dict.fromkeys(required(option))
        if len(keys := needed | dict(listed)) > MAX_KEYS:
            raise refusal("tools", f"has an object of {len(keys)} keys, and the most is {MAX_KEYS}")
        heads = {key: literal(syntax.before_key + key + syntax.after_key) for key in keys}
        values = {key: value(listed.get(key, others or True)) for key in keys}
        members = [(heads[key], values[key]) for key in keys if values[key]]
        other = None
        if other_value := value(others):
            head = " & ~".join([rf"({before} /[\w.$@-]{{1,128}}/ {after})", *heads.values()])
            other = f"{self._grammar.define('KEY', head)} {other_value}"
        if not (members or other):
            return f"{opening} {closing}"
        name, count = self._grammar.declare("object"), sum(bool(values[key]) for key in needed)
        punctuation = Punctuation(opening, "", separator, closing)
        self._grammar.rules += members_rules(name, members, count, other, 0, None, punctuation)
        return name

    def json(self, option: Option, without: frozenset[str] = frozenset()) -> str:
        """JSON for the option's types but `without`. Empty if none is left."""
        if not (types := option["type"] - without):
            return ""
        schema = self._parameters.as_schema(option | {"type": types})
        is_lenient = not self._parameters.function.get("strict")
        return self._grammar.json(schema | {"x-guidance": {"lenient": is_lenient}})

    def python_constants(self, option: Option) -> list[str]:
        """Those of `True`, `False` and `None` that fit. Templates write them so, not as JSON."""
        constants = [each for each, kind in _CONSTANTS if kind in option["type"]]
        listed = listed_values(option) or constants
        fitting = [each for each in constants if any(each is value for value in listed)]
        return [] if "allOf" in option else [literal(repr(each)) for each in fitting]

    def bare_string(self, option: Option, closing: str, *barred: str) -> str:
        """A string without escapes, through `closing`. It holds none of `barred`."""
        least, most = (_count(option.get(f"{end}Length")) for end in ("min", "max"))
        shape = f"/(?s:.{{{least or 0},{'' if most is None else most}}})/"
        if texts := [literal(text) for text in listed_values(option) if isinstance(text, str)]:
            shape += f" & ({' | '.join(texts)})"
        return self._grammar.shaped_text_through(shape, closing, barred)

    def array(self, option: Option, item: str, separator: str) -> str:
        least, most = (_count(option.get(f"{end}Items")) for end in ("min", "max"))
        if most == 0 or not item:
            return '"[" "]"'
        repeat = f"{{{max((least or 0) - 1, 0)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f"({literal(separator)} {item}){repeat}"
        return f'"[" ({item} {more}){"" if least else "?"} "]"'


def is_plain_object(option: Option) -> bool:
    return "object" in option["type"] and not _OF_KEYS.intersection(option)


def _count(bound: object) -> int | None:
    """None for no bound, and for one that is more than Lark can count."""
    return int(bound) if isinstance(bound, int | float) and 0 <= bound < 2**31 else None
