#!/bin/sh
# Build the image as $IMAGE (default wellcar:latest). Arguments go to `docker build`.
# BASE_IMAGE, EXTRAS, TORCH_BACKEND and EFA_VERSION become build arguments; BASE_IMAGE=standin needs no registry.
set -eu

cd "$(dirname "$0")/.."

if [ "${BASE_IMAGE:-}" = standin ]; then
    BASE_IMAGE=$(container/standin-base.sh)
    # Reach packages the way the host does.
    set -- --network host "$@"
fi
for name in BASE_IMAGE EXTRAS TORCH_BACKEND EFA_VERSION; do
    if [ -n "$(printenv $name)" ]; then set -- --build-arg $name "$@"; fi
done
if docker buildx version >/dev/null 2>&1; then
    # Attestations make the image an OCI index, which SageMaker has been reported to refuse.
    set -- --provenance=false "$@"
fi

exec docker build --tag "${IMAGE:-wellcar:latest}" "$@" .
