defaults:
  - inference
  - _self_

host: 127.0.0.1          # 0.0.0.0 lets other machines in
port: 8000               # 0 takes a free one
api_key: null            # the bearer token that callers must send; or set MERCURY_API_KEY
name: null               # in /v1/models; null is the checkpoint's
max_queue: 256           # requests that may wait for a slot
max_body: 1MiB
max_prompt_tokens: null  # null is the context
max_reply_tokens: 65536  # the most that max_tokens may be
drain_seconds: 60        # that replies get to finish after SIGTERM

hydra:
  help:
    template: |
      Serve a model under OpenAI's and Mercury's API, with a playground at /.

        mercury serve runs/a/export --port 8000
        mercury serve runs/a/export --api-key SECRET quantize=int8 refinement_steps=8

      Options, given as name=value or --name value. Decoding options are the requests' defaults:
