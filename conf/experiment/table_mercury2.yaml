# @package _global_
# Your checkpoint on the benchmarks of Mercury 2, whose weights and protocol are not public.
run_dir: runs/table_mercury2

rows:
  gpqa:
    task: {name: gpqa, path: null}
    published: {accuracy: 0.736, tokens_per_second: 1009, source: &press "Mercury 2's launch, as reported in the press; Blackwell"}
  lcb:
    task: {name: lcb, path: null, release: null, start_date: null, end_date: null, allow_unsandboxed: false}
    published: {accuracy: 0.673, tokens_per_second: 1009, source: *press}
  aime25:
    task: {name: aime, path: null}
    published: {accuracy: 0.911, tokens_per_second: 1009, source: *press}
