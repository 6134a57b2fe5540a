defaults:
  - base
  - _self_

checkpoint: null         # a folder, a hub id or a run's checkpoints/NAME.ckpt
output: null             # a new folder
format: mercury          # mercury, transformers, or peft for the adapter of a LoRA run
dtype: null              # float32, bfloat16 or float16; null is float32, or for transformers an import's own
quantize: null           # store the weights as fp8, int8 or none; null keeps them as they are
mask_token_id: null      # the mask token, for an imported checkpoint that does not name it
attention: null          # full or block, for an imported diffusion model that does not say
block_size: null         # tokens in a diffusion block, for a checkpoint that does not say
tokenizer: null          # a folder or a hub id, for a checkpoint that has none
chat: null               # whether a text prompt is a user's turn; null is as the checkpoint says
draft_model: null        # a block drafter or a smaller causal model, which the export then carries

hydra:
  help:
    template: |
      Write a copy of a model as an export in any precision, or for other programs.

        mercury export checkpoint=runs/a/export output=runs/a/fp8 quantize=fp8 dtype=bfloat16
        mercury export checkpoint=runs/a/export output=runs/a/llama format=transformers

      Options, given as name=value:
