# @package _global_
# SEDD-small's zero-shot perplexity. docs/evaluation.md says how this run differs.
run_dir: runs/table_sedd
checkpoint: louaaron/sedd-small
batch_size: 8

rows:
  wikitext2:
    task: {name: perplexity, path: null, join: true, draws: 32}
    published: {perplexity: 41.84, source: &paper "SEDD (Lou et al., 2024)"}
  ptb:
    task:
      name: perplexity
      path: hf:ptb-text-only/ptb_text_only::test@refs/convert/parquet
      join: true
      draws: 32
    published: {perplexity: 114.24, source: *paper}
