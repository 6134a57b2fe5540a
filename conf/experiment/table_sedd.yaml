# @package _global_
# SEDD-small's zero-shot perplexity. docs/evaluation.md says how this run differs.
run_dir: runs/table_sedd
checkpoint: louaaron/sedd-small
batch_size: 8

rows:
  wikitext2:
    task: {name: perplexity, path: null, end_each_row: true, detokenise: wikitext}
    # The paper lists this test split as WikiText103. Its 41.84 for WikiText2 is on the train split.
    published: {perplexity: 40.62, source: &paper "SEDD (Lou et al., 2024)"}
  ptb:
    task:
      name: perplexity
      path: hf:ptb-text-only/ptb_text_only::test@refs/convert/parquet
      end_each_row: true
      detokenise: ptb
    published: {perplexity: 114.24, source: *paper}
