"""The page that replays a reply."""

import html
import random
import re
import time

import pytest
from helpers import byte_tokenizer, diffusion_config, language_model, mercury_cli, reciting, refusal
from pages import browser, needs_chromium

import mercury
from mercury.cli.trace import trace_page

HOSTILE = "</div><script>document.title='run'</script> <img src=x> $nonce &amp; 你好"


def page_of(text, **options):
    tokenizer = byte_tokenizer()
    vocab, ids = len(tokenizer) + 1, [*tokenizer.encode(text), tokenizer.end_id]
    lm = language_model(
        reciting(ids, vocab), diffusion_config(vocab), [tokenizer.end_id], tokenizer
    )
    reply, updates = lm.follow([0], options)
    list(updates)
    return trace_page(text, reply)


def spans(page):
    found = re.findall(
        r'<span data-pass="(\d+)" data-confidence="(.*?)"(.*?)>(.*?)</span>', page, re.S
    )
    return [(int(n), float(sure), rest, html.unescape(text)) for n, sure, rest, text in found]


@pytest.mark.parametrize("seed", range(5))
def test_the_pieces_spell_the_reply(seed):
    text = "".join(random.Random(seed).choices(["hello", " ", "你", "😀", "é", "<", "\n"], k=30))
    assert "".join(span[3] for span in spans(page_of(text + " world", stop="orl"))) == text + " w"


@pytest.mark.parametrize("sampler", ["threshold", "euler", "autoregressive", "verified"])
def test_the_command_records_when_and_how_surely_each_token_settled(
    export, tmp_path, capsys, sampler
):
    options = [f"checkpoint={export}", f"sampler={sampler}", "temperature=0", "ignore_eos=true"]
    mercury_cli("sample", *options, "--prompt", "Ava", f"trace={tmp_path}/a.html")
    found, lm = spans((tmp_path / "a.html").read_text()), mercury.load(export)
    assert "".join(span[3] for span in found) + "\n" == capsys.readouterr().out
    out = lm.generate("Ava", sampler=sampler, temperature=0, ignore_eos=True)
    assert (
        min(span[0] for span in found) >= 1 and max(span[0] for span in found) == out.forward_passes
    )
    if sampler in ("autoregressive", "verified"):
        sure = lm.logits(lm.encode("Ava"))[0, -1, :-1].softmax(0).max().item()
        assert found[0][:2] == (1, pytest.approx(sure, abs=1e-3))
    assert "for one prompt" in refusal("sample", *options, "prompts=a.txt", "trace=a.html")


@pytest.mark.slow
@needs_chromium
def test_in_a_browser_it_replays_and_text_stays_text(tmp_path):
    from playwright.sync_api import expect

    (tmp_path / "a.html").write_text(page_of(HOSTILE))
    (tmp_path / "b.html").write_text("elsewhere")

    def shown_pass():
        number, found = int(page.input_value("#pass")), spans(page.content())
        assert page.text_content("output").startswith(f"pass {number} of")
        assert all(('"open"' in rest) == (n > number) for n, _, rest, _ in found)
        return number

    with browser() as chromium:
        page = chromium.new_page(color_scheme="dark")
        page.clock.install()
        page.goto((tmp_path / "a.html").as_uri())
        page.clock.pause_at(time.time() + 3600)
        assert page.title() == page.text_content("h1") and not page.locator("img").count()
        assert page.text_content("#reply") == HOSTILE and "still masked" in page.content()
        expect(page.locator("body")).to_have_css("background-color", "rgb(15, 19, 23)")
        last = shown_pass()
        for button, wanted in (("back", last - 1), ("back", last - 2), ("forward", last - 1)):
            page.click(f"#{button}")
            assert shown_pass() == wanted
        page.click("#replay")
        assert shown_pass() == 0
        page.clock.run_for(1300)
        page.click("#play")
        page.clock.run_for(1300)
        assert shown_pass() == 2
        page.goto((tmp_path / "b.html").as_uri())
        page.go_back()
        assert shown_pass() in (2, last)
