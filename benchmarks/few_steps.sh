#!/usr/bin/env bash
# What revision, temperature schedules and distillation each add to decoding in a few passes.
#
#   benchmarks/few_steps.sh problems runs/quickstart/export runs/few
#   benchmarks/few_steps.sh stories runs/pretrain_tiny/export runs/few TRAIN.txt HELD_OUT.txt
set -euo pipefail
kind=$1 start=$2 out=$3/$1
base=$out/base/export distilled=$out/distilled/export

score() {
    mercury evaluate -m "${task[@]}" checkpoint="$2" run_dir="$out/scores/$1" "${@:3}" > /dev/null
}

if [ "$kind" = problems ]; then
    # Longer chains in blocks of 64, so that a block holds three sums that depend on each other.
    data=(data.word_problems.min_steps=4 data.word_problems.max_steps=8 trainer.val_samples=0)
    task=(task=word_problems task.min_steps=4 task.max_steps=8 max_tokens=256 temperature=0.7)
    mercury train experiment=quickstart init_from="$start" "${data[@]}" block_size=64 \
        data.word_problems.count=4000 trainer.max_steps=200 run_dir="$out/base"
    further=(experiment=distill init_from="$base" "${data[@]}" data.limit=2400 trainer.max_steps=300)
    mercury train "${further[@]}" teacher.temperature=0 teacher.revision=0.3 run_dir="$out/distilled"
    mercury train "${further[@]}" teacher.sampler=null run_dir="$out/labelled"
    for model in "$base" "$distilled"; do
        mercury calibrate checkpoint="$model" "${task[@]}" task.seed=1 refinement_steps=4 replies=128
    done
    steps=refinement_steps=4 revision=revision=0.3
    score more "$base" refinement_steps=8,64 revision=0,0.3 temperature_schedule=constant
    score labelled "$out/labelled/export" "$steps"
else
    mkdir -p "$out"
    # The first six words of held-out paragraphs: some to fit the schedule on, and others to score.
    awk 'NF > 20 { print tolower($1 " " $2 " " $3 " " $4 " " $5 " " $6) "\n" }' "$5" > "$out/all.txt"
    head -n 300 "$out/all.txt" > "$out/scored.txt"
    tail -n 2000 "$out/all.txt" > "$out/fitted.txt"
    task=(task=generation task.path="$out/scored.txt" task.judge=openai-community/gpt2)
    task+=(max_tokens=48 temperature=0.7)
    [ -d "$base" ] || mercury export checkpoint="$start" output="$base"
    mercury train experiment=distill init_from="$base" data.path="$4" run_dir="$out/distilled"
    for model in "$base" "$distilled"; do
        mercury calibrate checkpoint="$model" task.path="$out/fitted.txt" max_tokens=48
    done
    steps=refinement_steps=2,4,8,16 revision=revision=0.05
fi

score causal "$base" sampler=autoregressive
score schedules "$base" "$steps" temperature_schedule=constant,linear,learned
score revision "$base" "$steps" "$revision" temperature_schedule=constant
score distilled "$distilled" "$steps" temperature_schedule=constant
score together "$distilled" "$steps" "$revision" temperature_schedule=learned
mercury report "$out/scores"
