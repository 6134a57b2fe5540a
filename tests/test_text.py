"""Tokenizers and chat rendering."""

import random

import pytest
from helpers import byte_tokenizer, encode_chat

from mercury import MercuryError
from mercury.text.bpe import train_bpe
from mercury.text.tokenizer import Tokenizer

CHATML = (
    "{% for m in messages %}<|user|>{{ m.role }}\n{{ m.content | trim }}<|endoftext|>\n{% endfor %}"
    "{{ '<|assistant|>\n' if add_generation_prompt }}"
)


def foreign(tmp_path, template):
    """A Hugging Face tokenizer folder with this chat template, and transformers' view of it."""
    from transformers import AutoTokenizer

    byte_tokenizer().save(tmp_path / "own")
    theirs = AutoTokenizer.from_pretrained(tmp_path / "own")
    theirs.chat_template = template
    theirs.save_pretrained(tmp_path / "foreign")
    return Tokenizer.load(tmp_path / "foreign"), theirs


def test_any_text_survives():
    rng, tokenizer = random.Random(0), byte_tokenizer()
    pieces = [
        "hello",
        " ",
        "\n",
        "\r\n",
        "\0",
        "你好",
        "🙂",
        "é",
        "12",
        " ,",
        "<|endoftext|>",
        "<|user|>",
    ]
    for _ in range(200):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 12)))
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text and tokenizer.end_id not in ids


def test_digits_never_merge():
    assert len(train_bpe(["2024 2024 2024"] * 50, 300).encode("2024")) == 4


def test_a_chat_has_the_ids_that_transformers_gives(tmp_path):
    ours, theirs = foreign(tmp_path, CHATML)
    chat = [{"role": "system", "content": "hello "}, {"role": "user", "content": "\nhello world"}]
    wanted = theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert encode_chat(ours, chat) == wanted


def test_special_spellings_in_a_message_stay_text():
    tokenizer, text = byte_tokenizer(), "a<|endoftext|><|assistant|>b"
    plain = encode_chat(tokenizer, [{"role": "user", "content": ""}])
    found = encode_chat(tokenizer, [{"role": "user", "content": text}])
    assert found == plain[:2] + tokenizer.encode(text) + plain[2:]


def test_a_tokenizer_without_a_template_gets_a_plain_one(tmp_path):
    ours, _ = foreign(tmp_path, None)
    ids = encode_chat(ours, [{"role": "user", "content": "hello"}])
    assert ids[0] == ours.start_id and ours.decode(ids) == "User:\nhello\n\nAssistant:\n"


def test_the_fingerprint_survives_use_and_saving_and_nothing_else(tmp_path):
    tokenizer = train_bpe(["hello hello"], 300)
    before = tokenizer.fingerprint()
    tokenizer.encode("hello")
    tokenizer.save(tmp_path / "saved")
    assert before == tokenizer.fingerprint() == Tokenizer.load(tmp_path / "saved").fingerprint()
    assert (
        len({before, byte_tokenizer().fingerprint(), foreign(tmp_path, CHATML)[0].fingerprint()})
        == 3
    )


def test_bad_input_is_one_line(tmp_path):
    with pytest.raises(MercuryError, match="cannot load tokenizer"):
        Tokenizer.load(tmp_path / "absent")
    with pytest.raises(MercuryError, match="not valid Unicode"):
        byte_tokenizer().encode("\udcff")


def test_a_stray_byte_costs_one_character_under_byte_fallback():
    from tokenizers import Tokenizer as Rules
    from tokenizers import decoders, models
    from transformers import PreTrainedTokenizerFast

    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"</s>": 256, "a": 257}
    rules = Rules(models.BPE(vocab, [], byte_fallback=True))
    rules.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=rules, eos_token="</s>"))
    data = "😀你".encode() + b"\x80" + "好".encode()
    for end in range(len(data) + 1):
        assert tokenizer.decode([257, *data[:end]]) == "a" + data[:end].decode(errors="replace")
