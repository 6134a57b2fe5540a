"""The playground, in headless Chromium."""

import re

import pytest
from pages import browser, needs_chromium
from playwright.sync_api import expect
from servers import babbler, serving

import mercury

pytestmark = [pytest.mark.slow, needs_chromium]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("playground") / "model"
    babbler(1024).save(path)
    return path


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, key="secret") as running:
        yield running


@pytest.fixture(scope="module")
def chromium():
    with browser() as running:
        yield running


@pytest.fixture
def page(chromium, server):
    """The playground with its key, and with dials that were set before the key was."""
    page = chromium.new_page()
    asked, errors = [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(server.url)
    expect(page.locator("#error")).to_contain_text("API key")
    for field, value in {
        "prompt": "hello",
        "steps": "3",
        "temperature": "0",
        "length": "32",
    }.items():
        page.fill(f"#{field}", value)
    page.uncheck("#slow")
    page.fill("#key", "secret")
    page.press("#key", "Tab")
    expect(page.locator("#model")).to_contain_text("context of 1024")
    yield page
    assert not errors and all(url.startswith(server.url) for url in asked)
    page.close()


def generate(page, button="#generate"):
    page.click(button)
    expect(page.locator("#stop")).to_be_disabled(timeout=60_000)


def test_a_race_takes_turns_and_names_its_winner_on_a_phone(page, folder):
    events = []
    page.on("request", lambda request: request.post_data and events.append("sent"))

    def answer(route):
        response = route.fetch()
        events.append("done")
        route.fulfill(response=response)

    page.route("**/completions", answer)
    page.set_viewport_size({"width": 375, "height": 667})
    generate(page, "#race")
    assert events == ["sent", "done", "sent", "done"]
    verdict = r"(Diffusion|Autoregressive) wins, with [\d.]+x the tokens a second"
    expect(page.locator("#verdict")).to_contain_text(re.compile(verdict))
    lanes = {"#main": {"refinement_steps": 3}, "#baseline": {"sampler": "autoregressive"}}
    for lane, options in lanes.items():
        wanted = mercury.load(folder).generate("hello", temperature=0, max_tokens=32, **options)
        assert page.text_content(f"{lane} .text") == wanted.text
        assert f"{wanted.forward_passes} passes" in page.text_content(f"{lane} header .figures")
        expect(page.locator(lane)).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_the_refining_is_slowed_explained_and_can_be_stepped_through(page):
    page.check("#slow")
    page.click("#generate")
    page.wait_for_selector("#main .draft:has-text('░')")
    expect(page.locator("#legend")).to_contain_text("░ is a token that is still masked")
    page.uncheck("#slow")
    expect(page.locator("#main .replay")).to_be_visible(timeout=60_000)
    final = page.text_content("#main .text")
    page.click("#main .back")
    assert "░" in page.text_content("#main .text")
    page.click("#main .forward")
    assert page.text_content("#main .text") == final
    page.fill("#main .replay input", "1")
    expect(page.locator("#main .replay output")).to_contain_text("draft 1 of")


def test_the_controls_say_what_they_do(page):
    expect(page.locator("#steps + small")).to_contain_text("Only a ceiling")
    page.select_option("#sampler", "autoregressive")
    expect(page.locator("#steps")).to_be_disabled()
    expect(page.locator("#race")).to_be_hidden()
    page.click("#examples >> text=A story")
    assert page.input_value("#prompt") == "Once upon a time"
    page.fill("#length", "1")
    generate(page)
    expect(page.locator("#main header")).to_contain_text("Autoregressive1 token · 1 pass ·")
    expect(page.locator("#generate")).to_be_focused()


def test_an_unfinished_reply_says_so(page):
    generate(page)
    expect(page.locator("#main .ending")).to_contain_text("Cut off")
    page.route("**/completions", lambda route: None)  # The reply never comes.
    with page.expect_request("**/completions"):
        page.click("#generate")
    generate(page, "#stop")
    expect(page.locator("#main .ending")).to_contain_text("Stopped")
    expect(page.locator("#stop")).to_be_focused()
    expect(page.locator("#error")).to_be_empty()


def test_each_failure_is_explained(page):
    for prompt, message in ((" ", "Type a prompt"), ("x" * 2000, "too long")):
        page.fill("#prompt", prompt)
        generate(page)
        expect(page.locator("#error")).to_contain_text(message)
    page.route("**/v1/**", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    generate(page)
    expect(page.locator("#error")).to_contain_text("status 502")
    page.route("**/v1/**", lambda route: route.abort())
    generate(page)
    expect(page.locator("#error")).to_contain_text("cannot be reached")


def test_a_restart_with_another_model_is_noticed(page):
    def as_a_causal_model(route):
        listing = route.fetch().json()
        listing["data"][0]["samplers"] = ["autoregressive"]
        listing["data"][0]["defaults"]["sampler"] = "autoregressive"
        route.fulfill(json=listing)

    page.route("**/models", as_a_causal_model)
    generate(page)
    expect(page.locator("#main h2")).to_have_text("Autoregressive")
    assert page.input_value("#length") == "32"


def test_turns_are_sent_and_text_stays_text(page):
    hostile = {"type": "json_schema", "json_schema": {"schema": {"const": "<img src=x> 😀"}}}
    sent = []

    def held_to_a_schema(route):
        sent.append(route.request.post_data_json["messages"])
        route.continue_(post_data=route.request.post_data_json | {"response_format": hostile})

    page.route("**/completions", held_to_a_schema)
    generate(page)
    expect(page.locator("#main .text")).to_have_text('"<img src=x> 😀"')
    page.click("#keep")
    page.keyboard.type("and then?")
    generate(page)
    assert [x["content"] for x in sent[1]] == ["hello", '"<img src=x> 😀"', "and then?"]
    assert page.locator("#turns p").count() == 2 and not page.locator("img").count()
    page.click("#clear")
    expect(page.locator("#turns")).to_be_empty()
