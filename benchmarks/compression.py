"""Next-token accuracy on a text with a quantised cache or quantised weights, against neither.

    python benchmarks/compression.py HuggingFaceTB/SmolLM2-135M-Instruct wiki.test.raw

Every token reads the pages before its own from the quantised cache, as it would in decoding.
"""

import argparse
from pathlib import Path

import torch

import mercury
from mercury.data.files import lines_of

WINDOW = 1024
ROWS = [("none", "full"), ("none", "fp8"), ("none", "int4"), ("fp8", "full"), ("fp8", "adaptive")]
ROWS += [("int8", "full")]


@torch.inference_mode()  # for the kernels that decoding uses
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=16, help="spread evenly over the text")
    parser.add_argument("--only", help="one value of quantize, beside the first row")
    arguments = parser.parse_args()
    baseline = None  # the first row's accuracy
    for quantize, kv_cache in [
        ROWS[0],
        *(row for row in ROWS[1:] if arguments.only in (None, row[0])),
    ]:
        lm = mercury.load(arguments.checkpoint, quantize=quantize, kv_cache=kv_cache)
        assert lm.tokenizer is not None
        text = torch.tensor(lm.tokenizer.encode("".join(lines_of(arguments.text)))).unfold(
            0, WINDOW, WINDOW
        )
        hits, nats = [], []
        for ids in text[torch.linspace(0, len(text) - 1, arguments.windows).long()]:
            logits = lm.logits(ids)[0, :-1]
            hits.append(logits.argmax(1) == ids[1:])
            nats.append(torch.nn.functional.cross_entropy(logits, ids[1:]))
        accuracy = torch.cat(hits).float().mean().item()
        baseline = baseline or accuracy
        print(
            f"quantize={quantize:5} kv_cache={kv_cache:9} accuracy {accuracy:.2%}"
            f" ({accuracy / baseline:.1%} kept)   {torch.stack(nats).mean():.3f} nats per token"
        )


if __name__ == "__main__":
    main()
