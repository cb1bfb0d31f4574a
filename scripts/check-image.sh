#!/bin/sh
# Builds the image with buildah and sends a request through its entry point. Needs root, but no Docker engine.
#
#   sh scripts/check-image.sh BASE_IMAGE [more arguments for `buildah build`]
set -eu
cd "$(dirname "$0")/.."
base=$1
shift
export STORAGE_DRIVER=vfs BUILDAH_ISOLATION=chroot
buildah build --format docker --build-arg "BASE_IMAGE=$base" --tag milepost-check "$@" .
container=$(buildah from milepost-check)
trap 'buildah rm "$container" >/dev/null' EXIT
.venv/bin/python -m benchmarks.image "$container"
