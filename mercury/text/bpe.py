"""Train a byte-level BPE tokenizer, for a run that names no tokenizer.

Every byte is in the vocabulary, so any text is valid input. Digits never merge, which is what lets
a small model learn arithmetic.
"""

from collections.abc import Iterable, Sequence

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from mercury.text.tokenizer import Tokenizer

_END_TOKEN = "<|endoftext|>"
_SPECIAL_TOKENS = [_END_TOKEN, "<|system|>", "<|user|>", "<|assistant|>"]
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}"
)
MIN_VOCAB_SIZE = 256 + len(_SPECIAL_TOKENS)


def train_bpe(texts: Iterable[str], vocab_size: int, markers: Sequence[str] = ()) -> Tokenizer:
    """Return a tokenizer of `vocab_size` tokens, or fewer if `texts` runs out of pairs to merge.

    `markers` are further special tokens, such as those for filling in the middle.
    """
    from transformers import PreTrainedTokenizerFast

    bpe = tokenizers.Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Digits(individual_digits=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[*_SPECIAL_TOKENS, *markers],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(texts, trainer)
    backend = PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        bos_token=_END_TOKEN,
        eos_token=_END_TOKEN,
        chat_template=_CHAT_TEMPLATE,
    )
    return Tokenizer(backend)
