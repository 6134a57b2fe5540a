# @package _global_
# Fast-dLLM's GSM8K table for LLaDA-8B-Instruct. docs/evaluation.md says how this run differs.
defaults:
  - override /task: gsm8k

run_dir: runs/table_fast_dllm
checkpoint: GSAI-ML/LLaDA-8B-Instruct
dtype: bfloat16
batch_size: 1
max_tokens: 256
block_size: 32
refinement_steps: 32

task:
  shots: 5
  shots_seed: 1234
  shots_as_turns: false

rows:
  plain:
    sampler: confidence
    published: {accuracy: 0.793, tokens_per_second: 6.7, source: &paper "Fast-dLLM (Wu et al., 2025), flexible, A100"}
  cache:
    sampler: confidence
    cache: prefix
    published: {accuracy: 0.795, tokens_per_second: 21.2, source: *paper}
  parallel:
    sampler: threshold
    threshold: 0.9
    published: {accuracy: 0.792, tokens_per_second: 16.5, source: *paper}
  both:
    sampler: threshold
    threshold: 0.9
    cache: prefix
    published: {accuracy: 0.785, tokens_per_second: 54.4, source: *paper}
