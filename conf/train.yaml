defaults:
  - common
  - model: small
  - schedule: loglinear
  - objective: block
  - loss: default
  - reward: task         # for experiment=rl
  - optimizer: muon
  - trainer: default
  - logger: csv
  - task: null           # scored at each validation
  - _self_
  - experiment: null

run_dir: runs/train      # the same command with the same run_dir resumes
seed: 0
dropout: 0.0             # the probability, on the output of each residual branch
init_from: null          # a folder or a hub id to start from
noise: null              # absorbing or uniform; null is as in init_from, else absorbing
block_size: null         # tokens in a diffusion block; null is as in init_from, else 16

data:
  path: null             # a file, a folder, a pattern or hf:owner/name; see docs/data.md
  limit: null            # only the first examples
  fim_share: 0.0         # of the texts, learnt as a gap between a prefix and a suffix
  short_share: 0.5       # of a whole-sequence model's rows of text, cut into shorter ones in training
  prompt_dropout: 0.0    # the share of rows whose prompt is masked, which prepares for `guidance`
  columns:               # if the rows have none of the usual names
    text: null
    prompt: null
    response: null
    messages: null
  validation_path: null  # null holds out a share of `path`
  validation_share: 0.02
  separator: null        # between the documents of a text file; null is a blank line
  encoding: null         # of the files, such as gb18030; null is UTF-8 or UTF-16
  tokenizer: null        # a Hugging Face name or folder; null trains a byte-level BPE on the data
  vocab_size: null       # of that BPE (2048)
  max_length: 1024       # tokens in a row
  batch_size: 16         # rows in a step, over all devices and accumulation
  workers: 0
  cache_dir: null        # for tokenised data; null is the cache of `datasets`

lora:                    # train low-rank adapters on init_from; the export has them merged in
  rank: null
  alpha: null            # their effect is scaled by alpha / rank (the rank)

drafter:                 # freeze init_from, and train adapters that only noisy tokens meet
  rank: null

block_drafter:           # freeze init_from, and train a small separate model that drafts for it
  layers: null
  mlp_width: null        # (twice the width)
  target_layers: null    # whose outputs it reads, from 0 (three: early, late and the last)
  vocabulary: 4096       # it drafts only the replies' commonest tokens; null is all
  correction_rank: 128   # of the step that tells a drafted token the one before it; null is none
  label_temperature: 0.5 # of the target's distribution, which it learns; 0 learns the reply's token
  blocks_per_row: 256    # a longer reply trains on a sample of its positions
  quantize: null         # run init_from as int8 or fp8 while its replies and states are made
  store_states: null     # keep the target's hidden states on disk (true on a CPU)

teacher:                 # train on init_from's own replies to the data's prompts
  sampler: null          # how it writes them; null trains on the data itself
  refinement_steps: null # (a pass for each token)
  temperature: null      # these four default to the checkpoint's
  top_p: null
  revision: null
  max_tokens: null

rl:                      # train on the model's own replies to `task`; see experiment=rl
  likelihood: null       # grpo is the clean stream's exact one, and espo the diffusion bound
  group_size: 8          # rollouts for each question; data.batch_size counts rollouts
  temperature: 1.0       # of the rollouts
  sampler: null          # of the rollouts; null is autoregressive for grpo, and diffusion for espo
  advantage: standardised  # or leave_one_out, which gives an unbiased gradient
  negative_weight: null  # multiplies the advantages that are negative (1 for grpo, 0 for espo)
  steps_per_round: 1     # optimizer steps on each round of rollouts
  clip: 0.2              # how far a later step of a round may move a likelihood ratio from 1
  kl_weight: 0.0         # on the divergence from init_from
  noise_samples: 2       # for espo: draws of masks for each rollout
  other_stream_weight: 0.1  # on the other stream's usual loss, over the better rollouts
  speed_weight: 0.0      # the most that a right reply gains by taking few passes
  questions: 20000       # how many a task generates to train on

balance:                 # of a model's experts; null is the router's default
  loss_weight: null      # (0.1)
  z_weight: null         # softmax only (0.001)
  bias_rate: null        # sigmoid only (0.001)

hydra:
  help:
    template: |
      Train a model and export it to RUN_DIR/export. The same command resumes.

        mercury train experiment=quickstart run_dir=runs/a
        mercury train experiment=pretrain_tiny data.path=text.txt trainer.max_steps=500
        mercury train experiment=finetune init_from=runs/a/export data.path=chat.jsonl
        mercury train experiment=owt_block trainer=fsdp trainer.devices=8

      Options, given as name=value. Decoding options that you set become the export's defaults:
