"""Undo the word-level tokenisation of WikiText and the Penn Treebank, by SEDD's rules.

Both corpora have spaces around their punctuation, which no web text has. Published zero-shot
perplexities are measured after these replacements, so their quirks are kept.
"""

import re
from typing import Literal

Corpus = Literal["wikitext", "ptb"]

_BRACKETS = ["()", "[]", "{}", '""', "''"]
# Each is a pattern and its replacement. They are applied in this order.
_RULES: dict[Corpus, list[tuple[str, str]]] = {
    "wikitext": [
        ("s '", "s'"),
        *((f" @{re.escape(mark)}@ ", mark) for mark in "-,."),
        *((f" {re.escape(mark)} ", f"{mark} ") for mark in ":;.!?,"),
        *(
            (rf"\{opening}\s*([^\{closing}]*?)\s*\{closing}", rf"{opening}\1{closing}")
            for opening, closing in map(tuple, _BRACKETS)
        ),
        *((" ".join("=" * level), "=" * level) for level in (4, 3, 2)),
        (" ° ", "°"),
        (" \n", "\n"),
        ("\n ", "\n"),
        (" N ", " 1 "),
        (" 's", "'s"),
    ],
    "ptb": [
        (" 's", "'s"),
        ("s ' ", "s' "),
        (" n't", "n't"),
        (" \n ", "\n"),
        (r"\\/", "/"),
        (" N(?= )", " 1"),  # The corpus has N in place of every number.
        (r"([$#]) 1", r"\g<1>1"),
        ("<unk>", "?"),
    ],
}


def detokenise(text: str, corpus: Corpus) -> str:
    """Return one row of `corpus` as ordinary text."""
    if corpus == "ptb":
        text = text.strip()  # The hub's rows are stripped, and the original file's are not.
    for pattern, replacement in _RULES[corpus]:
        text = re.sub(pattern, replacement, text)
    return text
