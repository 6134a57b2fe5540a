defaults:
  - inference
  - _self_

host: 127.0.0.1          # 0.0.0.0 lets other machines in
port: 8000               # 0 takes any free port
api_key: null            # the bearer token that clients must send; or set MERCURY_API_KEY
allowed_origins: []      # other sites whose pages may call the server, such as [https://chat.example]
name: null               # the model's name in /v1/models; null takes it from the checkpoint
max_queue: 256           # the most requests that may wait to join the batch
max_body: 1MiB           # the largest body of an HTTP request
max_prompt_tokens: null  # the longest prompt; null allows any that fits the model's context
max_reply_tokens: 65536  # the most that max_tokens may be
prefill_tokens: null     # a longer prompt is read in chunks of this size; null is 128 on a CPU, else 2048
idle_seconds: 30         # a connection on which no request arrives for this long is closed
drain_seconds: 60        # how long replies get to finish after SIGTERM

hydra:
  help:
    template: |
      Serve a model under OpenAI's and Inception's API, with a playground at /.

        mercury serve runs/a/export --port 8000
        mercury serve runs/a/export --api-key SECRET quantize=int8 refinement_steps=8

      Options, given as name=value or --name value. Decoding options are the requests' defaults:
