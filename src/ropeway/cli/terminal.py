"""`ropeway generate` and `ropeway chat`: a model in the terminal, with no server."""

import os
import shlex
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option, secho

from ropeway.cli import options
from ropeway.core.errors import ContextLengthError, InvalidRequestError, RopewayError
from ropeway.core.request import GenerationRequest

if TYPE_CHECKING:
    from ropeway.engine.engine import InferenceEngine

_Message = dict[str, Any]


@options.expand_flags
def generate(
    model: options.Model,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text, or - to read stdin.")],
    raw: Annotated[
        bool, Option("--raw", help="Continue the text as it is, without the chat template.")
    ] = False,
    image: Annotated[
        list[Path] | None,
        Option(help="An image to ask about. Repeat it for several.", exists=True, dir_okay=False),
    ] = None,
    system: options.System = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    seed: options.Seed = None,
    *,
    flags: options.LoadFlags,
    log_level: options.LogLevel = options.Level.INFO,
) -> None:
    """Answer one prompt. A model with no chat template continues the text instead."""
    if raw and (system is not None or image):
        flag = "--image" if image else "--system"
        raise BadParameter(f"{flag} needs the chat template, which --raw turns off.")
    files = [_read_image(path) for path in image or ()]
    if prompt == "-":
        prompt = _read_stdin()
    if not prompt:
        raise BadParameter("The prompt is empty.")
    request = _request(flags, max_tokens, temperature, top_p, seed)
    with _load(model, flags) as engine:
        if system is None and not files and (raw or engine.model.tokenizer.chat_template is None):
            request = replace(request, prompt=prompt)
        else:
            request = replace(request, messages=[*_opening(system), _question(files, prompt)])
        _print_answer(engine, request, [])


@options.expand_flags
def chat(
    model: options.Model,
    system: options.System = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    seed: options.Seed = None,
    *,
    flags: options.LoadFlags,
    log_level: options.LogLevel = options.Level.INFO,
) -> None:
    """Talk with a model."""
    if sys.stdin.isatty():
        import readline  # noqa: F401 - importing it gives `input` line editing and history

    request = _request(flags, max_tokens, temperature, top_p, seed)
    with _load(model, flags) as engine:
        if engine.model.tokenizer.chat_template is None:
            raise RopewayError(f"{model} has no chat template. Try `ropeway generate`.")
        _note("Ctrl-C stops an answer. /clear starts over. /exit or Ctrl-D leaves.")
        if engine.model.image_processor:
            _note("/image PATH adds an image to your next message.")
        history = _opening(system)
        files: list[bytes] = []
        while (line := _read_line()) != "/exit":
            if line == "/clear":
                history, files = _opening(system), []
            elif line.partition(" ")[0] == "/image":
                try:
                    files.append(_read_image(_typed_path(line.removeprefix("/image").strip())))
                except RopewayError as error:
                    _note(str(error))
            elif line:
                history, files = _take_turn(engine, request, history, _question(files, line)), []


def _request(
    flags: options.LoadFlags,
    max_tokens: int | None,
    temperature: float | None,
    top_p: float | None,
    seed: int | None,
) -> GenerationRequest:
    """All but its prompt."""
    names: list[str] = list(flags["lora"] or ())
    if len(names) > 1:
        raise BadParameter("This command answers with one adapter, so give --lora once.")
    adapter = names[0] if names else None
    return GenerationRequest(
        max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed, adapter=adapter
    )


def _load(model: str, flags: options.LoadFlags) -> "InferenceEngine":
    from ropeway.engine.engine import InferenceEngine

    return InferenceEngine.from_pretrained(model, **flags)


def _message(role: str, content: object) -> _Message:
    return {"role": role, "content": content}


def _question(files: list[bytes], text: str) -> _Message:
    images = [{"type": "image", "image": file} for file in files]
    return _message("user", [*images, {"type": "text", "text": text}])


def _typed_path(text: str) -> Path:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    with suppress(ValueError):
        if len(words := shlex.split(text)) == 1:
            text = words[0]
    return Path(os.path.expanduser(text))


def _read_image(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise RopewayError(f"Could not read {path}: {error.strerror}.") from None


def _opening(system: str | None) -> list[_Message]:
    return [] if system is None else [_message("system", system)]


def _read_stdin() -> str:
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as stdin:
            return stdin.read()
    except UnicodeDecodeError as error:
        raise RopewayError(f"Standard input is not UTF-8 text: {error}") from None


def _read_line() -> str:
    """It takes Ctrl-C twice to leave, since one may have been meant for an answer just ended."""
    for note in ("\nCtrl-C again leaves.", ""):
        try:
            return input("> " if sys.stdin.isatty() else "").removeprefix("\ufeff").strip()
        except KeyboardInterrupt:
            _note(note)
        except EOFError:
            _note("")
            break
    return "/exit"


def _take_turn(
    engine: "InferenceEngine",
    request: GenerationRequest,
    history: list[_Message],
    question: _Message,
) -> list[_Message]:
    """Returns the conversation after the turn. An interrupted answer stays as far as it got."""
    messages = [*history, question]
    pieces: list[str] = []
    try:
        _print_answer(engine, replace(request, messages=messages), pieces)
    except ContextLengthError as error:
        _note(f"{error} Send less, or /clear the conversation.")
        return history
    except InvalidRequestError as error:
        if len(question["content"]) == 1:
            raise
        _note(str(error))  # A bad image must not cost the conversation.
        return history
    except KeyboardInterrupt:
        _note("[stopped]")
    return [*messages, _message("assistant", "".join(pieces))]


def _print_answer(engine: "InferenceEngine", request: GenerationRequest, pieces: list[str]) -> None:
    """Streams the answer to stdout, its thought and figures to stderr, and all text to `pieces`."""
    from ropeway.chat.formats import FORMATS
    from ropeway.chat.reply_parser import ReplyParser, hides_markers

    started_s = time.perf_counter()
    first_token_s = None
    prepared = engine.pipeline.prepare(request)
    if hides_markers(prepared.reply_format, engine.model.tokenizer):
        prepared = replace(prepared, skip_special_tokens=False)
    parser = ReplyParser(prepared.reply_format)
    handle = engine.submit(prepared)
    try:
        for chunk in handle:
            first_token_s = first_token_s or time.perf_counter()
            pieces.append(chunk.text)
            for block, text in parser.push(chunk.text, chunk.finish_reason):
                if block.kind == "reasoning":
                    secho(text or "", dim=True, err=True, nl=False)
                elif text:
                    print(text, end="", flush=True)
                elif block.index:
                    _note("\n")  # A blank line between the thought and the answer.
    finally:
        handle.abort()
        print(flush=True)
        if (name := prepared.reply_format.call_format) and FORMATS[name].frames_text:
            pieces[:] = [parser.message().content]  # The template writes its own headers.
    ended_s = time.perf_counter()
    result = handle.result()
    token_count = result.usage.completion_tokens
    figures = [f"{result.usage.prompt_tokens} tokens in, {token_count} out"]
    if first_token_s is not None and token_count > 1:
        figures.append(f"first after {(first_token_s - started_s) * 1000:.0f} ms")
        figures.append(f"then {(token_count - 1) / (ended_s - first_token_s):.1f} a second")
    if result.seed is not None:
        figures.append(f"seed {result.seed}")
    if result.finish_reason == "length":
        figures.append("cut off at the token limit")
    _note(f"[{', '.join(figures)}]")


def _note(text: str) -> None:
    secho(text, dim=True, err=True)
