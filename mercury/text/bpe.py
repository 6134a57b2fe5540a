"""Train a byte-level BPE tokenizer, for a run that names no tokenizer.

Every byte is in the vocabulary, so any text is valid input. Digits never merge, which is what lets
a small model learn arithmetic.

A character of several bytes becomes one token before any pair of characters does. Diffusion draws
neighbouring tokens independently, so a character that is split would often be invalid UTF-8.
"""

import collections
import json
import logging
import re
from collections.abc import Iterable, Sequence

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from mercury.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_END_TOKEN = "<|endoftext|>"
_SPECIAL_TOKENS = [_END_TOKEN, "<|system|>", "<|user|>", "<|assistant|>"]
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}"
)
MIN_VOCAB_SIZE = 256 + len(_SPECIAL_TOKENS)

_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
# This is how `ByteLevel` cuts a text into words, across which no token is formed.
_WORD = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# Characters that are together at most this share of the text may stay split, to save tokens.
_RARE_SHARE = 0.001

Merge = tuple[str, str]


def train_bpe(texts: Iterable[str], vocab_size: int, markers: Sequence[str] = ()) -> Tokenizer:
    """Return a tokenizer of `vocab_size` tokens, or fewer if `texts` runs out of pairs to merge.

    `markers` are further special tokens, such as those for filling in the middle.
    """
    from transformers import PreTrainedTokenizerFast

    texts = list(texts)
    special_tokens = [*_SPECIAL_TOKENS, *markers]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    max_merges = vocab_size - len(special_tokens) - len(alphabet)
    digits = pre_tokenizers.Digits(individual_digits=True)
    byte_level = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])

    characters, merges = _whole_characters(texts, max_merges, vocab_size)
    if characters:
        words = pre_tokenizers.Sequence(
            [digits, pre_tokenizers.Split(tokenizers.Regex(_WORD), "isolated")]
        )
        symbols = [*map(chr, range(128)), *characters]
        learnt = _learn_merges(texts, words, symbols, max_merges - len(merges))
        merges += [(_as_bytes(left), _as_bytes(right)) for left, right in learnt]
    else:
        merges = _learn_merges(texts, byte_level, alphabet, max_merges)

    tokens = dict.fromkeys([*special_tokens, *alphabet, *map("".join, merges)])
    vocabulary = {token: index for index, token in enumerate(tokens)}
    bpe = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
    bpe.pre_tokenizer = byte_level
    bpe.decoder = decoders.ByteLevel()
    bpe.add_special_tokens(special_tokens)
    backend = PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        bos_token=_END_TOKEN,
        eos_token=_END_TOKEN,
        chat_template=_CHAT_TEMPLATE,
    )
    return Tokenizer(backend)


def _whole_characters(
    texts: Sequence[str], max_merges: int, vocab_size: int
) -> tuple[list[str], list[Merge]]:
    """Return the characters beyond ASCII that get a token, and the merges of their bytes.

    All get one if that takes at most half of the merges. Otherwise the rarest stay split.
    """
    counts = collections.Counter(x for text in texts for x in _NOT_ASCII.findall(text))
    merges_of = {character: _merges_of(character) for character in counts}
    num_needed = len({merge for merges in merges_of.values() for merge in merges})
    num_split = counts.total()
    may_stay_split = 0 if 2 * num_needed <= max_merges else _RARE_SHARE * sum(map(len, texts))
    characters: list[str] = []
    merges: dict[Merge, None] = {}
    for character, count in counts.most_common():
        new = [merge for merge in merges_of[character] if merge not in merges]
        if len(merges) + len(new) > max_merges or num_split <= may_stay_split:
            break
        characters.append(character)
        merges |= dict.fromkeys(new)
        num_split -= count
    if num_split:
        logger.warning(
            f"warning: a vocabulary of {vocab_size:,} splits {len(counts) - len(characters):,} of"
            " the data's characters into bytes, which diffusion may garble;"
            f" data.vocab_size={vocab_size - max_merges + 2 * num_needed} keeps all of them whole"
        )
    return characters, list(merges)


def _merges_of(character: str) -> list[Merge]:
    symbols = _as_bytes(character)
    return [(symbols[:index], symbols[index]) for index in range(1, len(symbols))]


def _as_bytes(text: str) -> str:
    """Return `text` as a byte-level vocabulary spells it, with one symbol for each byte."""
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return spell.pre_tokenize_str(text)[0][0]


def _learn_merges(
    texts: Sequence[str], words: pre_tokenizers.PreTokenizer, alphabet: list[str], count: int
) -> list[Merge]:
    """Return up to `count` merges of the symbols in `alphabet`, the most frequent first."""
    bpe = tokenizers.Tokenizer(models.BPE())
    bpe.pre_tokenizer = words
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + max(count, 0),
        min_frequency=2,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    bpe.train_from_iterator(texts, trainer)
    return [(left, right) for left, right in json.loads(bpe.to_str())["model"]["merges"]]
