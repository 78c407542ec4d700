#!/usr/bin/env bash
# Takes the place of inference/run_react_infer.sh. Run it from DeepResearch's top folder.
set -a
source .env
cd inference

exec berth run "$MODEL_PATH" --port 6001-6008 -- python -u run_multi_react.py \
  --model "$MODEL_PATH" --dataset "$DATASET" --output "$OUTPUT_PATH" \
  --roll_out_count "$ROLLOUT_COUNT" --max_workers "$MAX_WORKERS" \
  --temperature "$TEMPERATURE" --presence_penalty "$PRESENCE_PENALTY" \
  --total_splits "${WORLD_SIZE:-1}" --worker_split "$((${RANK:-0} + 1))"
