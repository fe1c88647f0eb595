"""`ropeway generate` and `ropeway chat` on real models."""

import subprocess
import sys

import pytest

from ropeway import GenerationRequest, InferenceEngine
from ropeway.cli.terminal import _question, _take_turn
from tests.support.chat_models import ChatExecutor
from tests.support.http_server import ROPEWAY

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def ropeway(*arguments, stdin=""):
    command = [*ROPEWAY, *arguments, "--temperature", "0"]
    return subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8")


def test_generate_prints_only_the_answer_to_stdout():
    run = ropeway("generate", MODEL, "What is the capital of France?", "--max-tokens", "7")
    assert (run.returncode, run.stdout) == (0, "The capital of France is Paris.\n")
    assert "7 out" in run.stderr


def test_generate_continues_raw_text_from_a_file_saved_on_windows():
    arguments = ["generate", MODEL, "--raw", "--max-tokens", "4"]
    from_stdin = ropeway(*arguments, "-", stdin="\ufeffCount:\r\none, two, three,")
    from_argument = ropeway(*arguments, "Count:\none, two, three,")
    assert from_stdin.stdout == from_argument.stdout == " four, five,\n"
    assert "9 tokens in" in from_stdin.stderr


def test_chat_keeps_the_conversation_until_it_is_cleared_and_survives_an_overflow():
    lines = ["\ufeffHello\r", "Hello", "/clear\r", "word " * 300, "", "Hello"]
    limits = ["--max-tokens", "4", "--max-model-len", "128"]
    run = ropeway("chat", MODEL, *limits, stdin="\n".join(lines))
    assert run.returncode == 0
    figures = [line for line in run.stderr.splitlines() if "tokens in" in line]
    first, second, third = (int(line[1:].split()[0]) for line in figures)
    assert first == third < second
    assert "maximum context length is 128" in run.stderr


@pytest.mark.parametrize("are_markers_special", [False, True])
def test_a_thought_is_shown_apart_from_the_answer(capsys, are_markers_special):
    executor = ChatExecutor("hermes", special_markers=["<think>", "</think>"] * are_markers_special)
    executor.say(reply := "<think>\nred\n</think>\n\nblue")
    with InferenceEngine(executor) as engine:
        history = _take_turn(engine, GenerationRequest(), [], _question([], "hi"))
    printed = capsys.readouterr()
    assert printed.out == "blue\n"
    assert printed.err.startswith("red\n\n[")
    assert history[-1] == {"role": "assistant", "content": reply}


def test_chat_needs_a_template():
    run = ropeway("chat", "distilbert/distilgpt2")
    assert run.returncode == 1
    assert "has no chat template" in run.stderr.splitlines()[-1]


def test_the_command_line_loads_nothing_heavy_before_a_command_runs():
    code = "import sys, ropeway.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"numpy", "pydantic", "uvicorn", "tokenizers", "huggingface_hub", "grpc", "torch"}
    assert heavy.isdisjoint(loaded)
