"""Metrics, log lines and the dashboard's state, from a real server."""

import json
import logging
from threading import Event

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ropeway import GenerationRequest
from ropeway.server.monitoring import request_log
from ropeway.server.monitoring.timeline import WAITING_LANES
from tests.support.http_server import wait_until
from tests.support.scheduler_rig import Rig, prompt

SECRET = "xyzzy"


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "ropeway.requests")

    def read(count):
        def messages():
            return [m.removeprefix("request ") for m in caplog.messages if m[:9] == "request {"]

        wait_until(lambda: len(messages()) >= count)
        return list(map(json.loads, messages()))

    return read


def test_histograms_are_cumulative_and_by_priority(start_server):
    server = start_server("one two three four")
    for priority in ("high", "high", "normal"):
        body = {"prompt": "red", "priority": priority, "max_tokens": 3}
        server.http.post("/v1/completions", json=body).raise_for_status()
    families = {f.name: f for f in text_string_to_metric_families(server.http.get("/metrics").text)}

    def values(name, suffix, **labels):
        family = families[f"ropeway_{name}_seconds"]
        assert family.type == "histogram"
        return [
            sample.value
            for sample in family.samples
            if sample.name.endswith(suffix) and labels.items() <= sample.labels.items()
        ]

    for name in ("time_to_admission", "time_to_first_token"):
        assert values(name, "_count", model="fake") == [0, 1, 2, 0]
        buckets = values(name, "_bucket", priority="high")
        assert (buckets == sorted(buckets), buckets[-1]) == (True, 2)
    assert values("inter_token", "_count") == values("inter_token", "_bucket", le="+Inf") == [6]
    assert sum(values("time_to_first_token", "_sum")) > sum(values("time_to_admission", "_sum")) > 0


def test_each_request_has_one_line_under_the_id_that_its_client_got(start_server, lines, caplog):
    server = start_server(f"one {SECRET}", keys=["first-key", "second-key"])
    messages = [{"role": "user", "content": SECRET}]
    responses = [
        server.http.post("/v1/completions", json={"prompt": SECRET, "max_tokens": 2}),
        server.http.post("/v1/chat/completions", json={"messages": messages, "stream": True}),
        server.http.post(
            "/v1/messages", json={"messages": messages}, headers={"x-api-key": "second-key"}
        ),
    ]
    first, second, third = found = lines(3)
    assert [line["id"] for line in found] == [r.headers["x-request-id"] for r in responses]
    assert [line["outcome"] for line in found] == ["length", "stop", "stop"]
    assert responses[0].json()["usage"].items() > {"prompt_tokens": first["prompt_tokens"]}.items()
    assert first["caller"] == second["caller"] != third["caller"]
    state = server.http.get("/dashboard/state").text
    assert first["id"] in state
    assert first["caller"] not in state
    for private in (SECRET, "first-key"):
        assert private not in caplog.text + state


def test_a_refused_request_has_a_line_that_no_path_can_break(start_server, lines, caplog):
    server = start_server("one", keys=["key"])
    server.http.post("/v1/completions", json={"prompt": "a", "model": SECRET})
    server.http.get("/a%0Ab%1B%E2%80%A8%22" + "c" * 500)
    server.http.post("/v1/completions", headers={"x-api-key": "wrong"})
    server.engine.drain()
    server.http.post("/v1/completions", json={"prompt": SECRET})
    assert {line["outcome"] for line in lines(4)} == {"refused"}
    assert [(line["status"], line["code"], line["path"]) for line in lines(4)] == [
        (404, "model_not_found", "/v1/completions"),
        (404, None, '/a\nb\x1b\u2028"'.ljust(100, "c")),
        (401, "invalid_api_key", "/v1/completions"),
        (503, "shutting_down", "/v1/completions"),
    ]
    assert lines(4)[2]["reason"] == "The API key is not valid."
    assert all(message.isascii() and message.isprintable() for message in caplog.messages)
    assert SECRET not in caplog.text


def test_a_refusals_line_gives_its_reason_and_none_of_its_text(start_server, lines, caplog):
    server = start_server("one")
    reasons = {
        "The model '...' does not exist": {"model": f"it's \"{SECRET}\n" + SECRET * 99},
        "`max_tokens`: Input should be a valid integer.": {"max_tokens": SECRET},
        "The guided_regex can't be used": {"guided_regex": f"({SECRET}"},
        "This model's maximum context length is": {"prompt": f"{SECRET} " * 2000},
    }
    for count, (reason, fields) in enumerate(reasons.items(), start=1):
        server.http.post("/v1/completions", json={"prompt": "a"} | fields)
        assert lines(count)[-1]["reason"].startswith(reason)
    assert SECRET not in caplog.text


@pytest.mark.parametrize(("sent", "prompt_tokens"), [("red", 0), ([5, 6], 2)])
def test_a_full_queue_gives_one_line_not_two(start_server, lines, sent, prompt_tokens):
    server = start_server("one two", max_in_flight=1, max_queue_size=1)
    server.turnstile.close()
    server.turnstile.until_next_step(lambda: server.engine.submit(GenerationRequest("red")))
    server.engine.submit(GenerationRequest("red"))
    response = server.http.post("/v1/completions", json={"prompt": sent})
    assert response.status_code == 429
    server.turnstile.open()
    lines(3)
    server.stop()
    assert [line["outcome"] for line in lines(3)] == ["rejected", "stop", "stop"]
    assert lines(3)[0]["prompt_tokens"] == prompt_tokens
    assert lines(3)[0]["id"] == response.headers["x-request-id"]


@pytest.mark.parametrize(("names", "written"), [("abcdefg", "abcg"), ("abcdef", "abc")])
def test_a_stalled_log_loses_lines_and_says_so_but_stalls_no_request(
    lines, caplog, monkeypatch, names, written
):
    monkeypatch.setattr(request_log, "MAX_UNWRITTEN_LINES", 2)
    is_stalled, may_write = Event(), Event()

    def stall(record):
        is_stalled.set()
        return may_write.wait(30)

    monkeypatch.setattr(request_log.logger, "filters", [stall])
    rig = Rig()
    with request_log.request_log(rig.scheduler.activity, "fake"):
        for name in names:
            rig.submit(name, prompt(4), 1)
            rig.run()
            is_stalled.wait(30)
            if name == "f":
                may_write.set()
                lines(3)
    assert [line["id"] for line in lines(len(written))] == list(written)
    assert "3 requests have no line" in caplog.text


def test_the_state_gives_each_ended_request_once_and_only_the_head_of_the_queue(start_server):
    server = start_server("one two", max_in_flight=1)

    def timeline(after):
        return server.http.get("/dashboard/state", params={"after": after}).json()["timeline"]

    server.engine.generate(["red", "green"], progress=False)
    assert [len(timeline(after)["requests"]) for after in (0, 1, 2, 99)] == [2, 1, 0, 2]
    server.turnstile.close()
    server.turnstile.until_next_step(lambda: server.engine.submit(GenerationRequest("red")))
    for _ in range(WAITING_LANES + 5):
        server.engine.submit(GenerationRequest("red"))
    numbers = sorted(request["number"] for request in timeline(timeline(0)["cursor"])["requests"])
    assert (numbers, timeline(0)["unlisted_count"]) == (list(range(3, 4 + WAITING_LANES)), 5)
    for bad in ("-1", "x", "²", "9" * 5000):
        response = server.http.get("/dashboard/state", params={"after": bad})
        assert (response.status_code, response.json()["error"]["param"]) == (400, "after")


def test_a_key_sees_only_the_outline_of_another_keys_request(start_server):
    server = start_server("one two", keys=["mine", "theirs"])

    def complete(key):
        body, headers = {"prompt": "red"}, {"x-api-key": key}
        return server.http.post("/v1/completions", json=body, headers=headers)

    my_id, their_id = (complete(key).headers["x-request-id"] for key in ("mine", "theirs"))
    state = server.http.get("/dashboard/state")
    mine, theirs = sorted(state.json()["timeline"]["requests"], key=lambda lane: lane["number"])
    assert (mine["id"], mine["completion_tokens"] > 0) == (my_id, True)
    assert their_id[:8] not in state.text
    outline = {"number", "priority", "outcome", "total_ms", "arrived_s", "ended_s", "changes"}
    assert theirs.keys() == {"id", "is_foreign", *outline}
