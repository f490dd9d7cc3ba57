#!/bin/sh
# Train a small model in IMAGE as SageMaker would start it, with no network, and fail unless the model learned.
set -eu

image=${1:-wellcar:latest}
ml=$(mktemp -d)
trap 'rm -rf "$ml"' EXIT

fail() {
    echo "Smoke test of $image failed: $1" >&2
    exit 1
}

mkdir -p "$ml/input/config" "$ml/input/data/train" "$ml/model" "$ml/output"
echo '{"target": "side", "epochs": "10", "batch_size": "32"}' >"$ml/input/config/hyperparameters.json"
echo '{"train": {"TrainingInputMode": "File"}}' >"$ml/input/config/inputdataconfig.json"
echo '{"current_host": "algo-1", "hosts": ["algo-1"]}' >"$ml/input/config/resourceconfig.json"
awk 'BEGIN {
    srand(1)
    print "x,y,side"
    for (row = 0; row < 1000; row++) { x = rand(); y = rand(); print x "," y "," (x > y ? "below" : "above") }
}' >"$ml/input/data/train/points.csv"

status=0
docker run --rm --network none --user "$(id -u):$(id -g)" --volume "$ml:/opt/ml" --env TRAINING_JOB_NAME=smoke \
    "$image" train >"$ml/log" 2>&1 || status=$?
cat "$ml/log"

[ $status = 0 ] || fail "the job exited with $status."
[ -s "$ml/model/model.pth" ] || fail "the job saved no model."
awk '/^## val_accuracy ##: / && $NF > 0.85 { learned = 1 } END { exit !learned }' "$ml/log" ||
    fail "no epoch's val_accuracy passed 0.85."
echo "Smoke test of $image passed."
