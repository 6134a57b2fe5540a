"""The model card of an export: the `README.md` that the Hugging Face hub shows and indexes."""

from mercury.checkpoint.config import CheckpointConfig
from mercury.diffusion.config import DiffusionConfig

_TEMPLATE = """\
---
{metadata}
---

# A Mercury language model

Exported by the open Mercury framework, which is independent of Inception.

| | |
|---|---|
{facts}

```python
import mercury

lm = mercury.load("FOLDER_OR_HUB_ID")
print(lm.{example})
```
"""


def model_card(config: CheckpointConfig, has_tokenizer: bool) -> str:
    """Return the model card's text."""
    example = 'generate("Any text").text' if has_tokenizer else "generate([1, 2, 3]).token_ids"
    return _TEMPLATE.format(
        metadata="\n".join(_metadata(config)),
        facts="\n".join(f"| {name} | {value} |" for name, value in _facts(config).items()),
        example=example,
    )


def _metadata(config: CheckpointConfig) -> list[str]:
    lines = ["library_name: mercury", "pipeline_tag: text-generation"]
    if config.diffusion.denoises:
        lines.append("tags: [diffusion-language-model]")
    if config.base_model:
        lines.append(f"base_model: {config.base_model}")
    return lines


def _facts(config: CheckpointConfig) -> dict[str, str]:
    model = config.model
    facts = {
        "Decoding": "; ".join(_ways_to_decode(config.diffusion)),
        "Shape": f"{model.layers} layers of width {model.width}",
    }
    if model.moe is not None:
        facts["Experts"] = f"{model.moe.active} of {model.moe.experts} per token"
    if model.quantize is not None:
        facts["Quantised"] = model.quantize
    facts["Vocabulary"] = f"{model.vocab_size:,}"
    facts["Context"] = f"{model.context_length:,} tokens"
    if config.base_model:
        facts["Based on"] = f"{config.base_model}, whose licence applies"
    return facts


def _ways_to_decode(diffusion: DiffusionConfig) -> list[str]:
    ways = []
    if diffusion.denoises:
        is_whole_sequence = diffusion.objective.whole_sequence
        span = "the whole sequence" if is_whole_sequence else f"blocks of {diffusion.block_size}"
        ways.append(f"diffusion with {diffusion.noise} noise over {span}")
    if diffusion.predicts_next_token:
        ways.append("autoregressive")
    return ways
