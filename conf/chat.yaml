defaults:
  - inference
  - _self_

system: null             # the system prompt; null leaves it to the chat template

hydra:
  help:
    template: |
      Talk with a model in the terminal. Type /help there for its commands.

        mercury chat runs/a/export
        mercury chat HuggingFaceTB/SmolLM2-135M-Instruct quantize=int8 --system "Answer briefly."

      Options, given as name=value or --name value:
