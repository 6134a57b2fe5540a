"""The playground, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import babbler, serving

import mercury

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed"),
]


def test_it_refines_races_stops_and_loads_nothing_else(tmp_path):
    babbler(1024).save(tmp_path / "model")
    lm = mercury.load(tmp_path / "model")
    hostile = {"type": "json_schema", "json_schema": {"schema": {"const": "<img src=x> 😀"}}}
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"]
    with serving(tmp_path / "model", key="secret") as server, sync_playwright() as driver:
        page = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=flags
        ).new_page()
        asked, errors = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(server.url)
        expect(page.locator("#error")).to_contain_text("API key")
        page.fill("#key", "secret")
        page.press("#key", "Tab")
        expect(page.locator("#model")).to_contain_text("context of 1024")

        page.fill("#prompt", "hello")
        for dial, value in {"#steps": "3", "#temperature": "0", "#length": "32"}.items():
            page.fill(dial, value)
        page.click("#race")
        page.wait_for_selector("#main .draft:has-text('░')")
        expect(page.locator("#verdict")).to_contain_text("tokens a pass", timeout=60_000)
        lanes = {"#main": {"refinement_steps": 3}, "#baseline": {"sampler": "autoregressive"}}
        for lane, options in lanes.items():
            wanted = lm.generate("hello", temperature=0, max_tokens=32, **options)
            assert page.text_content(f"{lane} .text") == wanted.text
            assert f"{wanted.forward_passes} passes" in page.text_content(f"{lane} .figures")

        page.fill("#length", "1000")
        page.click("#generate")
        page.click("#stop")
        expect(page.locator("#generate")).to_be_enabled()
        server.settle()

        page.fill("#prompt", "x" * 2000)
        page.click("#generate")
        expect(page.locator("#error")).to_contain_text("too long")

        def held_to_a_schema(route):
            route.continue_(post_data=route.request.post_data_json | {"response_format": hostile})

        page.route("**/completions", held_to_a_schema)
        page.fill("#prompt", "hello")
        page.uncheck("#slow")
        page.click("#generate")
        expect(page.locator("#main .text")).to_have_text('"<img src=x> 😀"')
        assert not page.locator("img").count() and not errors
        assert all(url.startswith(server.url) for url in asked)
