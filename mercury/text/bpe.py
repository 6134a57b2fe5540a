"""Train a byte-level BPE, for runs that name no tokenizer.

Every byte is in the vocabulary, so any text is valid input. Digits never merge, which is what lets
a small model learn arithmetic.
"""

from collections.abc import Iterable, Sequence

from tokenizers import Tokenizer as Rules
from tokenizers import decoders, models, pre_tokenizers, trainers

from mercury.text.tokenizer import Tokenizer

_END = "<|endoftext|>"
_SPECIALS = [_END, "<|system|>", "<|user|>", "<|assistant|>"]
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}"
)
MIN_VOCAB_SIZE = 256 + len(_SPECIALS)


def train_bpe(texts: Iterable[str], vocab_size: int, markers: Sequence[str] = ()) -> Tokenizer:
    """At most `vocab_size` tokens: fewer if `texts` runs out of pairs to merge."""
    from transformers import PreTrainedTokenizerFast

    rules = Rules(models.BPE())
    rules.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Digits(individual_digits=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    rules.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[*_SPECIALS, *markers],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    rules.train_from_iterator(texts, trainer)
    return Tokenizer(
        PreTrainedTokenizerFast(
            tokenizer_object=rules, bos_token=_END, eos_token=_END, chat_template=_TEMPLATE
        )
    )
