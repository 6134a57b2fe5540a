"""`make demo-real`: a pretrained model writes the same replies sooner, with no training.

    python examples/same_words_sooner.py [FOLDER_OR_HUB_ID]

Each prompt is answered greedily twice: a token at a time, and then with `sampler=verified`, which
drafts tokens by looking up the text so far, and verifies them together in one pass.
"""

import sys
import time

import mercury

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 200

CODE = """def average_price(orders):
    total = 0
    count = 0
    for order in orders:
        if order["status"] == "paid":
            total += order["price"] * order["quantity"]
            count += order["quantity"]
    if count == 0:
        return None
    return total / count"""
NOTE = (
    "The libary will be closed on Monday for repairs to the roof. Books that are due on that day"
    " can be returnd on Tuesday without a fine. The reading room on the second floor stays closed"
    " until the end of the month, and the evening talks move to the town hall."
)
PROMPTS = {
    "editing code": f"Add type hints to this function:\n\n```python\n{CODE}\n```",
    "proofreading": f"Correct the spelling in this text:\n\n{NOTE}",
    "arithmetic": (
        "A baker makes 12 trays of 8 rolls, and sells 70 of the rolls. How many rolls are left?"
        " Think step by step."
    ),
    "writing code": "Write a Python class for a stack, with push, pop, peek and is_empty.",
    "open writing": "Describe a harbour town on a winter morning.",
}


def timed_reply(
    lm: mercury.LanguageModel, prompt: str, sampler: str
) -> tuple[mercury.Generation, float]:
    began = time.perf_counter()
    reply = lm.generate(prompt, sampler=sampler, temperature=0, max_tokens=MAX_TOKENS)
    return reply, time.perf_counter() - began


def main(checkpoint: str = MODEL) -> None:
    print(f"Loading {checkpoint} in int8.", flush=True)
    lm = mercury.load(checkpoint, quantize="int8")
    # The first reply builds the kernels, and measures what a pass costs on this machine.
    lm.generate("Hello", sampler="verified", max_tokens=16)

    table = [f"{'':14}same reply  tokens a pass  autoregressive  verified  speed-up"]
    for name, prompt in PROMPTS.items():
        plain, plain_seconds = timed_reply(lm, prompt, "autoregressive")
        verified, seconds = timed_reply(lm, prompt, "verified")
        print(f"\n--- {name} ---\n{verified.text}", flush=True)
        is_same = "yes" if verified.token_ids == plain.token_ids else "NO"
        per_pass = len(verified.token_ids) / verified.forward_passes
        table.append(
            f"{name:14}{is_same:>10}{per_pass:15.2f}{plain_seconds:14.2f} s{seconds:8.2f} s"
            f"{plain_seconds / seconds:9.2f}x"
        )
    print("", *table, sep="\n")
    print(
        "\nThe times include reading the prompt. Lookup gains where a reply repeats earlier text,"
        "\nand a trained drafter gains elsewhere too: see docs/speculative.md."
    )


if __name__ == "__main__":
    try:
        main(*sys.argv[1:2])
    except mercury.MercuryError as error:
        sys.exit(f"error: {error}")
