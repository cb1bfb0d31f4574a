#!/bin/sh
# Installs llama-server and redis-server into .tools/engines, unless they are there or on PATH.
# Most tests need neither, so what cannot be had is reported and is no failure.
set -u
cd "$(dirname "$0")/.." || exit 1
prefix="$PWD/.tools/engines"

have() {
    command -v "$1" >/dev/null || [ -x "$prefix/bin/$1" ]
}

# llama.cpp's caching changes from build to build. This is the one that the documented figures come from.
have llama-server || set -- "$@" "llama.cpp=${LLAMA_CPP_BUILD:-9222}"
have redis-server || set -- "$@" redis-server
[ $# -gt 0 ] || exit 0

if command -v micromamba >/dev/null; then
    echo "Installing $* from conda-forge into .tools/engines"
    if [ -d "$prefix/conda-meta" ]; then verb=install; else verb=create; fi
    micromamba "$verb" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
    reason="micromamba could not install it"
else
    reason="there is no micromamba to install it with"
fi

for program in llama-server redis-server; do
    have "$program" || echo "Tests that need $program will be skipped: it is not on PATH, and $reason."
done
