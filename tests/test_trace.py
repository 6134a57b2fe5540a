"""The page that replays a reply."""

import html
import os
import random
import re
import shutil
import subprocess

import pytest
from helpers import byte_tokenizer, diffusion_config, language_model, mercury_cli, reciting, refusal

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
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_in_a_browser_it_replays_and_text_stays_text(tmp_path):
    page = page_of(HOSTILE)
    nonce = re.search(r'nonce="(\w+)"', page)[1]
    click = f"<script nonce={nonce}>document.querySelector('#play').click()</script>"
    (tmp_path / "a.html").write_text(page + click)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--dump-dom"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile"]
    flags += ["--virtual-time-budget=1500", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = ["chromium", *flags, (tmp_path / "a.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert "<title>A reply, pass by pass</title>" in dom and "<img" not in dom
    assert "".join(span[3] for span in spans(dom)) == HOSTILE
    shown = int(re.search(r"<output>pass (\d+) of", dom)[1])
    assert 0 < shown < 5 and all(('"open"' in rest) == (n > shown) for n, _, rest, _ in spans(dom))
