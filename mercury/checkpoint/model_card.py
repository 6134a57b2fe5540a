"""The model card of an export, as the Hugging Face hub reads it."""

from mercury.checkpoint.config import CheckpointConfig


def readme(card: CheckpointConfig, has_tokenizer: bool) -> str:
    model, diffusion = card.model, card.diffusion
    ways = []
    if diffusion.denoises:
        whole = diffusion.objective.whole_sequence
        span = "the whole sequence" if whole else f"blocks of {diffusion.block_size}"
        ways.append(f"diffusion with {diffusion.noise} noise over {span}")
    if diffusion.predicts_next_token:
        ways.append("autoregressive")
    facts = {
        "Decoding": "; ".join(ways),
        "Shape": f"{model.layers} layers of width {model.width}",
        "Experts": model.moe and f"{model.moe.active} of {model.moe.experts} per token",
        "Quantised": model.quantize,
        "Vocabulary": f"{model.vocab_size:,}",
        "Context": f"{model.context_length:,} tokens",
        "Based on": card.base_model and f"{card.base_model}, whose licence applies",
    }
    header = ["library_name: mercury", "pipeline_tag: text-generation"]
    header += ["tags: [diffusion-language-model]"] * diffusion.denoises
    header += [f"base_model: {card.base_model}"] * bool(card.base_model)
    call = 'generate("Any text").text' if has_tokenizer else "generate([1, 2, 3]).token_ids"
    lines = [
        *("---", *header, "---", "", "# A Mercury language model", ""),
        "Exported by the open Mercury framework, which is independent of Inception.",
        *("", "| | |", "|---|---|"),
        *(f"| {name} | {value} |" for name, value in facts.items() if value),
        *("", "```python", "import mercury", "", 'lm = mercury.load("FOLDER_OR_HUB_ID")'),
        *(f"print(lm.{call})", "```", ""),
    ]
    return "\n".join(lines)
