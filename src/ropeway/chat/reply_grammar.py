"""The Lark grammar of a reply that may hold reasoning or tool calls."""

from collections.abc import Mapping

from ropeway.chat.formats import FALLBACK, FORMATS
from ropeway.chat.formats.grammar import Grammar, literal
from ropeway.core.constraint import Constraint
from ropeway.core.reply_format import ReplyFormat, Thinking


def reply_constraint(
    reply_format: ReplyFormat,
    added_token_ids: Mapping[str, int],
    *,
    must_call: bool,
    answer: Constraint | None,
) -> Constraint | None:
    """Calls fit their functions, and a reply that makes none fits `answer`. Reasoning is free."""
    if reply_format.is_plain_text:
        return answer
    functions = reply_format.functions.values()
    if not (must_call or answer or any(function.get("strict") for function in functions)):
        return None
    grammar = Grammar(added_token_ids)
    form = FORMATS[reply_format.call_format or FALLBACK.name]
    calls = None
    if functions:
        call = grammar.define("call", " | ".join(form.call_rule(grammar, f) for f in functions))
        parallel = reply_format.parallel_calls
        calls = grammar.define("calls", form.calls_rule(grammar, call, parallel=parallel))
    text = _text_rule(grammar, answer) if answer and not must_call else None
    if calls and not (must_call or answer):
        rule = form.free_answer_rule(grammar, calls)
    else:
        rule = form.answer_rule(grammar, calls, text)
    thought = _thought_rule(grammar, reply_format.thinking) if reply_format.thinking else ""
    return Constraint(grammar="\n".join([f"start: {thought} ({rule})", *grammar.rules]))


def _thought_rule(grammar: Grammar, thinking: Thinking) -> str:
    rest = grammar.text_through(thinking.end) + r" /\n{1,2}/?"
    return rest if thinking.is_begun else f"({grammar.marker(thinking.start)} {rest})?"


def _text_rule(grammar: Grammar, answer: Constraint) -> str:
    import llguidance.gbnf_to_lark

    if isinstance(answer.json_schema, Mapping):
        return grammar.json(answer.json_schema)
    if answer.regex is not None:
        return grammar.define("answer", f"/{llguidance.regex_to_lark(answer.regex)}/")
    if answer.choice is not None:
        return grammar.define("CHOICE", " | ".join(map(literal, answer.choice)))
    lark = llguidance.gbnf_to_lark.any_to_lark(answer.grammar or "")
    return grammar.define("answer", f"%lark {{\n{lark}\n}}")
