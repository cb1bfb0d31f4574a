#!/bin/sh
# Runs tests/compose in private namespaces, with podman's state in a scratch folder. It needs root.
# The network there has no way out, and every process and mount ends with the tests.
#
#     sh scripts/test-compose.sh PYTHON [arguments for pytest]
. "$(dirname "$0")/install-common.sh"
cd "$(dirname "$0")/.."
python=$1
shift
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'exit 1' INT TERM

# The Dockerfile's pip can reach no index there, so its packages are fetched first.
"$python" -m pip download --quiet --python-version 3.13 --only-binary :all: --dest "$cache/compose-tools-1/wheels" \
    '.[events,otel]' hatchling

# This shell stays as process 1, which has to reap the orphans that podman makes.
unshare --mount --net --pid --kill-child --mount-proc sh -eus "$scratch" "$python" "$@" <<'INSIDE'
scratch=$1
python=$2
shift 2
ip link set lo up
for folder in /run /dev/shm /var/lib /var/cache /var/tmp; do
    mkdir -p "$scratch$folder"
    mount --bind "$scratch$folder" "$folder"
done
MILEPOST_TEST_NAMESPACES=private "$python" -m pytest --basetemp "$scratch/tests" tests/compose "$@" </dev/null
INSIDE
