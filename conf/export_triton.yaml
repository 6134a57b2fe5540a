defaults:
  - inference
  - _self_

output: null             # a new folder
name: mercury            # the model's name in Triton
streaming: true          # false gives whole replies only, which Triton's HTTP infer needs

hydra:
  help:
    template: |
      Write a model repository for NVIDIA's Triton Inference Server.

        mercury export-triton runs/a/export repository
        mercury export-triton checkpoint=runs/a/export output=repository quantize=fp8 dtype=bfloat16

      Options, given as name=value or --name value. Decoding options are the requests' defaults:
