"""The example, on the real Silero VAD and on speech from espeak-ng."""

import re
import runpy
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect, sync_playwright

from ropeway.tensor_models.config.messages import ModelConfig
from ropeway.tensor_models.runtimes.onnx_session import open_session
from tests.support.browser import CHROMIUM, OFF_THE_NETWORK
from tests.support.repository_server import repository_server
from tests.support.requirements import require

SCRIPT = Path(__file__).parents[3] / "examples" / "voice_activity" / "detect_speech.py"
example = SimpleNamespace(**runpy.run_path(SCRIPT))


@pytest.fixture(scope="module", autouse=True)
def _espeak():
    require(shutil.which("espeak-ng"), "The tests of speech need espeak-ng on PATH.")


def spoken(text, path, words_a_minute=160):
    subprocess.run(["espeak-ng", "-s", str(words_a_minute), "-w", path, text], check=True)
    return example.read_audio(path)


def alone(session, chunks):
    state, probabilities = np.zeros((2, 1, 128), np.float32), []
    for chunk in chunks:
        output, state = session.run(None, {"input": chunk, "state": state, "sr": np.array(16000)})
        probabilities.append(output.item())
    return probabilities


def test_64_interleaved_streams_get_what_each_gets_alone(tmp_path):
    streams = {}
    for number in range(1, 65):
        speech = spoken(f"Cabin {number}", tmp_path / "speech.wav", 120 + number)
        streams[number] = example.chunks_of(np.pad(speech, (number * 100, 4000)))
    folder = example.make_repository(tmp_path / "models")
    served = defaultdict(list)
    with repository_server(folder) as server, server.stream() as stream:
        for step in range(max(map(len, streams.values()))):
            talking = [number for number, chunks in streams.items() if step < len(chunks)]
            for number in talking:
                flags = "S" * (step == 0) + "E" * (step == len(streams[number]) - 1)
                stream.send("vad", {"input": streams[number][step]}, number, flags)
            for number, probability in zip(
                talking, stream.values(len(talking), "output"), strict=True
            ):
                served[number].append(probability)
        batches = server.metric("nv_inference_exec_count", "vad")
    assert batches < sum(map(len, streams.values())), "nothing was batched"
    session = open_session(example.silero_file(), ModelConfig())
    for number, chunks in streams.items():
        expected = alone(session, chunks)
        assert min(expected) < 0.1 < 0.9 < max(expected)
        # A batch is summed in another order than one row, which costs the last bits of a float.
        np.testing.assert_allclose(served[number], expected, rtol=0, atol=1e-5)


def test_one_command_prints_the_segments_of_a_stereo_file(tmp_path):
    speech = spoken("The lift never stops to let someone on", tmp_path / "speech.wav")
    samples = np.zeros(10 * 16000, np.float32)
    for start_s in (1, 6):
        samples[start_s * 16000 :][: len(speech)] = speech
    stereo = np.stack([samples, samples], axis=1).repeat(3, axis=0)
    soundfile.write(tmp_path / "talk.wav", stereo, 48000, "PCM_24")
    printed = subprocess.check_output([sys.executable, SCRIPT, tmp_path / "talk.wav"], text=True)
    times_s = [float(time) for time in re.findall(r"([\d.]+) s\b", printed)]
    length_s = np.flatnonzero(abs(speech) > 0.01)[-1] / 16000
    assert times_s == pytest.approx([1, 1 + length_s, 6, 6 + length_s], abs=0.25)


def test_the_page_marks_the_speech_that_its_microphone_hears(tmp_path):
    require(CHROMIUM, "The test of the microphone's page needs chromium on PATH.")
    speech = spoken("The lift never stops", tmp_path / "speech.wav")
    length_s = np.flatnonzero(abs(speech) > 0.01)[-1] / 16000
    # The browser plays it in a loop, so a slow start costs only the first time round.
    soundfile.write(tmp_path / "talk.wav", np.pad(speech, (8000, 8000)), 16000, "PCM_16")
    microphone = [
        *("--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"),
        f"--use-file-for-fake-audio-capture={tmp_path / 'talk.wav'}",
    ]
    command = [sys.executable, SCRIPT, "--microphone"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script:
        try:
            with sync_playwright() as playwright:
                arguments = [*OFF_THE_NETWORK, *microphone]
                browser = playwright.chromium.launch(executable_path=CHROMIUM, args=arguments)
                page, faults = browser.new_page(), []
                page.on("pageerror", lambda error: faults.append(error))
                page.goto(script.stdout.readline().split()[1])
                page.get_by_label("API key").fill("not needed (here)")
                page.get_by_role("button", name="Listen").click()
                expect(page.get_by_role("listitem").nth(2)).to_be_visible(timeout=30_000)
                second = page.get_by_role("listitem").nth(1).inner_text()
                page.get_by_role("button", name="Stop").click()
                expect(page.get_by_role("status")).to_have_text("Not listening")
                stream = page.get_by_label("Stream")
                stream.fill(stream.input_value().replace("/vad/", "/absent/"))
                page.get_by_role("button", name="Listen").click()
                expect(page.get_by_role("status")).to_contain_text("unknown model", timeout=30_000)
                browser.close()
        finally:
            script.terminate()  # Started in the background, it would ignore SIGINT.
    start_s, end_s = map(float, re.findall(r"([\d.]+) s\b", second))
    assert (end_s - start_s, faults) == (pytest.approx(length_s, abs=0.5), [])
