"""The dashboard in a real browser."""

import re
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from ropeway import GenerationRequest, Priority
from ropeway.engine.settings import ModelSettings
from ropeway.server.llm import answer
from ropeway.server.monitoring.timeline import WAITING_LANES
from ropeway.server.settings import ServerSettings
from ropeway.server.startup import Listeners, load_service
from ropeway.serving.spec import ModelSpec
from ropeway.text.tokenizer import Tokenizer
from tests.support.browser import CHROMIUM, OFF_THE_NETWORK
from tests.support.http_server import serving, wait_until
from tests.support.random_embedders import save_random_embedder
from tests.support.requirements import require
from tests.support.tiny_models import write_tiny_model
from tests.support.tokenizers import byte_level_backend

MARKUP = "<img src=x onerror=alert(1)></script><b>&amp;"
DESKTOP, PHONE = {"width": 1300, "height": 850}, {"width": 390, "height": 740}
LAPTOP = {"width": 1366, "height": 650}

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module", autouse=True)
def _chromium():
    require(CHROMIUM, "The dashboard's tests need chromium on PATH.")


@pytest.fixture(scope="module")
def shared_page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFF_THE_NETWORK)
        yield browser.new_page(viewport=DESKTOP, has_touch=True)
        browser.close()


@pytest.fixture
def page(shared_page):
    """Fails a test whose page throws, breaks its own policy, or asks another host for anything."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "dialog": lambda dialog: (faults.append(dialog.message), dialog.dismiss()),
        "console": lambda m: "Content Security Policy" in m.text and faults.append(m.text),
        "request": lambda r: r.url.startswith("http://127.0.0.1:") or faults.append(r.url),
    }
    for name, listener in listeners.items():
        shared_page.on(name, listener)
    yield shared_page
    shared_page.goto("about:blank")
    shared_page.unroute_all()
    shared_page.set_viewport_size(DESKTOP)
    for name, listener in listeners.items():
        shared_page.remove_listener(name, listener)
    assert not faults


@pytest.fixture
def repository(tmp_path):
    """One model with four slots, whose sequences do not expire meanwhile."""
    source = Path(__file__).parents[1] / "triton/models/total"
    config = shutil.copytree(source, tmp_path / "total") / "config.pbtxt"
    config.write_text(config.read_text().replace("count: 2", "count: 1"))
    return tmp_path


def start_sequences(server, count):
    for sequence_id in range(1, count + 1):
        body = {
            "inputs": [{"name": "X", "shape": [1, 1], "datatype": "INT32", "data": [1]}],
            "parameters": {"sequence_id": sequence_id, "sequence_start": True},
        }
        server.http.post("/v2/models/total/infer", json=body).raise_for_status()


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_lanes_follow_requests_through_every_phase(start_server, page):
    server = start_server("one two three four " * 9, max_in_flight=1, speculate="off")
    engine, turnstile = server.engine, server.turnstile

    def submit(priority):
        return engine.submit(GenerationRequest("red green " * 20, priority=priority))

    def lane(handle):
        return page.locator(f'.lane[data-id="{handle.request_id}"]')

    page.goto(f"{server.url}/dashboard")
    expect(page.locator("#no-requests")).to_be_visible()
    expect(page.locator("#repository")).to_be_hidden()
    turnstile.close()
    patient = turnstile.until_next_step(lambda: submit(Priority.BACKGROUND))
    expect(lane(patient)).to_have_accessible_name(re.compile("background priority, now in prefill"))
    turnstile.step()
    urgent, later = submit(Priority.CRITICAL), submit(Priority.NORMAL)
    turnstile.step()
    expect(lane(patient).locator("i")).to_have_class(["waiting", "prefill", "decode", "preempted"])
    expect(lane(later).locator("i")).to_have_class(["waiting"])
    expect(page.locator("#queue b")).to_have_text(["0", "0", "1", "1"])
    expect(page.locator("#running")).to_have_text("1")
    assert engine.kv_cache_pool.used_pages > 0
    expect(page.locator("#kv-total")).to_have_text(f"{engine.kv_cache_pool.used_pages} of 64 pages")
    # In one call on the lane, since its bars are replaced at every redraw.
    track, bar = lane(later).evaluate(
        "e => ['.track', 'i'].map(part => e.querySelector(part).getBoundingClientRect().toJSON())"
    )
    assert bar["right"] == pytest.approx(track["right"], abs=2.5)

    expect(page.locator("#detail-id")).to_have_text(patient.request_id)  # the slowest
    lane(later).click()
    expect(page.locator("#detail-why")).to_contain_text("100% in the queue")
    expect(page.locator("#detail-why")).to_contain_text("Every place in the batch was taken")

    page.get_by_role("button", name="Pause").click()
    later.abort()
    turnstile.open()
    urgent.result(30), patient.result(30)
    expect(page.locator("#queue-note")).to_have_text("empty")
    expect(lane(later).locator("i")).to_have_class(["waiting"])
    page.get_by_role("button", name="Resume").click()
    expect(lane(later).locator("i")).to_have_class(["waiting", "cut"])
    expect(page.locator("#detail-state")).to_have_text("normal priority, left by its client")
    expect(lane(patient)).to_have_accessible_name(re.compile("finished"))

    engine.drain()
    expect(page.locator("#status")).to_have_text("Shutting down")
    engine.close()
    expect(page.locator("#status")).to_have_text("The engine has stopped")
    server.stop()
    expect(page.locator("#status")).to_have_text("The server is not answering")


def test_the_chat_keeps_text_as_text_and_can_stop(start_server, page):
    server = start_server(MARKUP, name=MARKUP)
    page.goto(f"{server.url}/dashboard")
    expect(page.locator("#model-name")).to_have_text(MARKUP)
    say(page, f"雨 {MARKUP}")
    expect(page.locator("#chat-log .assistant")).to_have_text(MARKUP)
    expect(page.locator("#chat-log .user")).to_have_text(f"雨 {MARKUP}")
    expect(page.locator(".lane.mine")).to_contain_text("yours")
    expect(page.locator("#chat-send")).to_have_text("Send")
    assert page.locator("img, #chat-log b").count() == 0

    server.turnstile.close()
    page.get_by_label("Priority", exact=True).select_option("high")
    with page.expect_request("**/v1/chat/completions") as sent:
        say(page, "again")
    body = sent.value.post_data_json
    assert [m["content"] for m in body["messages"]] == [f"雨 {MARKUP}", MARKUP, "again"]
    expect(page.locator('.lane.mine[data-priority="high"]')).to_be_visible()
    page.get_by_role("button", name="Stop").click()
    wait_until(lambda: server.engine.stats.requests_by_outcome["aborted"] == 1)

    say(page, too_long := "long " * 2000)
    expect(page.locator("#chat-log .error")).to_contain_text("maximum context length")
    expect(page.get_by_label("Message")).to_have_value(too_long)


def test_a_repository_alone(start_server, repository, page):
    server = start_server(repository=repository)
    start_sequences(server, 3)
    page.goto(f"{server.url}/dashboard")
    expect(page.locator(".slots i")).to_have_class(["used", "used", "used", "free"])
    expect(page.locator(".model .heading > *")).to_have_text(["total", "3 of 4"])
    for part in ("#requests", "#chat", "#figures"):
        expect(page.locator(part)).to_be_hidden()


def test_the_language_model_is_listed_only_while_it_holds_sequences(start_server, repository, page):
    server = start_server("one two", repository=repository)
    page.goto(f"{server.url}/dashboard")
    expect(page.locator(".model h3")).to_have_text(["total"])
    body = {"text_input": "red", "parameters": {"sequence_id": 1, "sequence_start": True}}
    server.http.post("/v2/models/fake/generate", json=body).raise_for_status()
    expect(page.locator(".model .heading > *")).to_have_text(["total", "0 of 4", "fake", "1 open"])


def test_with_keys_the_page_asks_for_one(start_server, repository, page):
    no_template = Tokenizer(byte_level_backend(), {"eos_token": "<|im_end|>"}, None)
    keys = ["theirs", "mine"]
    server = start_server("one two", repository=repository, keys=keys, tokenizer=no_template)
    start_sequences(server, 1)
    server.http.post("/v1/completions", json={"prompt": "xyzzy"}).raise_for_status()
    response = page.goto(server.url)
    assert (response.status, "fake" in response.text()) == (401, False)

    def enter(key):
        page.get_by_label("API key").fill(key)
        page.get_by_label("API key").press("Enter")

    enter("wrong")
    expect(page.locator("#gate-error")).to_contain_text("does not accept")
    expect(page.locator("#board")).to_be_hidden()
    enter("ключ")
    enter(" mine ")
    expect(page.locator(".lane")).to_have_count(1)
    expect(page.locator(".slots .used")).to_have_count(1)
    assert "xyzzy" not in page.content()
    say(page, "red")
    expect(page.locator("#chat-log .assistant")).to_have_text("one two")

    page.reload()
    page.get_by_role("button", name="Forget key").click()
    expect(page.locator("#gate")).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length + document.cookie") == "0"


def test_it_watches_and_chats_with_the_model_that_is_picked(page, tmp_path):
    settings = ModelSettings(write_tiny_model(tmp_path, "llama"), threads=1)
    models = [ModelSpec(settings, [name], keep_alive_s=60) for name in ("first", MARKUP)]
    service = load_service(
        ServerSettings(models=models), Listeners(None, None, None), None, ExitStack()
    )
    with serving(service) as url:
        page.goto(f"{url}/dashboard")
        choice = page.locator("#model-choice")
        expect(page.locator("#status")).to_have_text("Not loaded")
        expect(page.locator("#served-list span")).to_have_text(["first", MARKUP])
        page.get_by_label("Chat with").select_option(MARKUP)
        with page.expect_request("**/v1/chat/completions") as sent:
            say(page, "hi")
        assert sent.value.post_data_json["model"] == MARKUP
        expect(page.locator("#served-list small")).to_have_text(["not loaded", "0 running"])
        expect(page.locator(".lane")).to_have_count(1)
        expect(choice.locator("option")).to_have_text(["first (not loaded)", MARKUP])
        choice.select_option("first")
        expect(page.locator(".lane")).to_have_count(0)
        expect(page.locator("#kv-total")).to_have_text("0 of 0 pages")
        expect(page.get_by_label("Chat with")).to_have_value("first")
        page.set_viewport_size(LAPTOP)
        page.evaluate("scrollTo(0, 0)")
        expect(page.get_by_label("Message")).to_be_in_viewport(ratio=1)
        page.set_viewport_size(PHONE)
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        page.locator("#served-list button").last.click()
        expect(page.locator(".lane")).to_have_count(1)


def test_the_chat_does_not_offer_an_embedder_that_has_yet_to_load(page, tmp_path):
    save_random_embedder(tmp_path / "embedder", "bert")
    write_tiny_model(tmp_path / "chat", "llama")
    models = [
        ModelSpec(ModelSettings(tmp_path / name, threads=1), [name], keep_alive_s=60)
        for name in ("embedder", "chat")
    ]
    service = load_service(
        ServerSettings(models=models), Listeners(None, None, None), None, ExitStack()
    )
    with serving(service) as url:
        page.goto(f"{url}/dashboard")
        notes = ["embedding \N{MIDDLE DOT} not loaded", "not loaded"]
        expect(page.locator("#served-list small")).to_have_text(notes)
        expect(page.locator("#chat-model option")).to_have_text(["chat"])


def run_requests(server, count):
    requests = [GenerationRequest("red", max_tokens=2)] * count
    return [result.request_id for result in server.engine.generate(requests, progress=False)]


def test_the_servers_address_leads_to_it_and_still_answers_a_probe(start_server, repository, page):
    server = start_server(repository=repository)
    page.goto(server.url)
    expect(page.locator(".model h3")).to_have_text(["total"])
    assert (server.http.head("/").status_code, server.http.get("/").status_code) == (200, 200)


def test_on_a_phone_a_tap_selects_and_a_scroll_does_not(start_server, page):
    server = start_server("one two")
    first, *_, last = run_requests(server, 6)
    page.set_viewport_size(PHONE)
    page.goto(server.url)
    page.locator(f'.lane[data-id="{first}"]').tap()
    expect(page.locator("#detail-title")).to_have_text("Selected")
    box = page.locator(f'.lane[data-id="{last}"]').bounding_box()
    touch, top = page.context.new_cdp_session(page), page.evaluate("scrollY")
    for kind, lift in [("Start", 0), ("Move", 40), ("Move", 120), ("End", None)]:
        points = [] if lift is None else [{"x": 200, "y": box["y"] + 5 - lift}]
        touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    wait_until(lambda: page.evaluate("scrollY") > top)
    expect(page.locator('.lane[aria-pressed="true"]')).to_have_attribute("data-id", first)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_a_restart_while_the_tab_is_hidden_never_mixes_lanes(start_server, page):
    """The second server has done more than the first, so no counter goes back."""
    old, new = start_server("one two"), start_server("one two")
    run_requests(old, 1)
    ids = [id_ for _ in range(3) for id_ in run_requests(new, 1)]
    page.goto(old.url)
    expect(page.locator(".lane")).to_have_count(1)
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true, configurable: true})")

    def from_new(route):
        route.fulfill(json=new.http.get(route.request.url.removeprefix(old.url)).json())

    page.route("**/dashboard/state*", from_new)
    page.evaluate("delete document.hidden; document.dispatchEvent(new Event('visibilitychange'))")
    expect(page.locator(f'.lane[data-id="{ids[0]}"]')).to_be_visible()
    assert page.locator(".lane").evaluate_all("all => all.map(lane => lane.dataset.id)") == ids


def test_a_chat_in_a_long_queue_is_marked_and_explained(start_server, page, monkeypatch):
    monkeypatch.setattr(answer, "KEEP_ALIVE_INTERVAL_S", 600)  # No header gives its id away.
    server = start_server("one two", max_in_flight=1)
    server.turnstile.close()
    server.turnstile.until_next_step(lambda: server.engine.submit(GenerationRequest("red")))
    for _ in range(WAITING_LANES + 8):
        server.engine.submit(GenerationRequest("red"))
    page.goto(server.url)
    say(page, "hi")
    expect(page.locator(".lane.mine")).to_have_accessible_name(
        "yours, normal priority, now waiting"
    )
    expect(page.locator("#detail-why")).to_contain_text(
        "in the queue, where it found 40 others. Every place in the batch was taken."
    )
    expect(page.locator("#lanes-note")).to_have_text("8 more waiting")


def test_a_cut_answer_and_errors_are_told_in_plain_words(start_server, page):
    server = start_server("one two three four " * 400)
    page.goto(server.url)
    say(page, "hi")
    expect(page.locator("#chat-log .note")).to_contain_text("Cut short")
    half = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'
    failures = {
        "The connection to the server was lost.": lambda route: route.abort(),
        "or a proxy before it, answered with status 502": lambda route: route.fulfill(status=502),
        "connection to the server was lost": lambda route: route.fulfill(body=half),
    }
    for count, (words, fail) in enumerate(failures.items()):
        page.route("**/v1/chat/completions", fail, times=1)
        say(page, "again")
        expect(page.locator("#chat-log .error").nth(count)).to_contain_text(words)


def test_markdown_is_rendered_and_can_neither_run_nor_load_anything(start_server, page):
    script = (
        "# Hi\n**a *b* c** `<i>` x_y_z 2 * 3 * 4\n\n2. one\n   - in\n3. two\n\n```py\n**k**\n```\n"
        "> q\n\n|h|\n|-|\n|d|\n\n[no](javascript:alert(1)) ![p](http://a.invalid/p)"
    )
    page.goto(start_server(script).url)
    say(page, "hi")
    expect(page.locator(".assistant a")).to_have_attribute("href", "http://a.invalid/p")
    assert re.sub("<a .*?>", "<a>", page.locator(".assistant").inner_html()) == (
        "<h3>Hi</h3><p><strong>a <em>b</em> c</strong> <code>&lt;i&gt;</code> x_y_z 2 * 3 * 4</p>"
        '<ol start="2"><li><p>one</p><ul><li><p>in</p></li></ul></li><li><p>two</p></li></ol>'
        "<pre><code>**k**</code></pre><blockquote><p>q</p></blockquote>"
        "<table><tr><th>h</th></tr><tr><td>d</td></tr></table>"
        "<p>[no](javascript:alert(1)) <a>p</a></p>"
    )


def test_a_double_click_sends_one_request_and_does_not_stop_it(start_server, page):
    server = start_server("one two")
    server.turnstile.close()
    page.goto(server.url)
    page.get_by_label("Message").fill("hi")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator(".lane.mine")).to_have_count(1)
    server.turnstile.open()
    expect(page.locator("#chat-send")).to_have_text("Send")
    expect(page.locator("#chat-log > :not(.reasoning)")).to_have_text(["hi", "one two"])
    expect(page.locator(".lane")).to_have_count(1)


def test_the_lanes_are_one_tab_stop_with_arrow_keys(start_server, page):
    server = start_server("one two")
    ids = run_requests(server, 4)
    page.goto(server.url)
    expect(page.locator(".lane")).to_have_count(4)
    page.get_by_role("button", name="Pause").focus()
    for key in ("Tab", "Home", "ArrowDown", "ArrowDown", "ArrowUp", "Enter"):
        page.keyboard.press(key)
    expect(page.locator('.lane[aria-pressed="true"]')).to_have_attribute("data-id", ids[1])
    page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="Clear")).to_be_focused()


def test_the_median_of_an_even_count_is_the_mean_of_the_middle_two(start_server, page):
    server = start_server("one two")
    run_requests(server, 4)
    for trace, wait_s in zip(
        server.engine.activity.ended_traces, (0.9, 0.1, 0.4, 0.2), strict=True
    ):
        trace.first_token_s = trace.arrived_s + wait_s
    page.goto(server.url)
    expect(page.locator("#first-token")).to_have_text("300 ms")
