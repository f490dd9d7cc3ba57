#!/bin/sh
# Build step: write the pins that EXTRAS and TORCH_BACKEND ask for to FOLDER/torch.txt and FOLDER/others.txt.
set -eu

folder=$1
mkdir -p "$folder"

if [ "$EXTRAS" = all ] && [ -z "$TORCH_BACKEND" ]; then
    cp requirements.txt chosen.txt
else
    cp requirements.txt constraints.txt
    # Another build of torch pins its own CUDA libraries. All else stays at the locked version.
    if [ -n "$TORCH_BACKEND" ]; then sed -i -E '/^(nvidia-|cuda-)/d' constraints.txt; fi
    if [ "$EXTRAS" = none ]; then EXTRAS=; fi
    uv pip compile pyproject.toml --quiet --no-cache --universal --python-version 3.11 --no-annotate \
        --constraints constraints.txt --output-file chosen.txt \
        ${EXTRAS:+--extra "$EXTRAS"} ${TORCH_BACKEND:+--torch-backend "$TORCH_BACKEND"}
fi

heavy='torch==|triton==|nvidia-|cuda-'
grep -E "^($heavy)" chosen.txt >"$folder/torch.txt"
grep -vE "^(#|$heavy)" chosen.txt >"$folder/others.txt"
