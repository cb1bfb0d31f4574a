#!/bin/sh
# Puts the servers that tests run, and docker-compose, in .tools/engines/bin, unless they are there or on PATH.
# Most tests need none of them, so what cannot be had is reported and is no failure.
set -u
cd "$(dirname "$0")/.." || exit 1
prefix="$PWD/.tools/engines"

have() {
    command -v "$1" >/dev/null || [ -x "$prefix/bin/$1" ]
}

reason="there is no micromamba to install it with"

fetch() {
    folder=$1
    shift
    command -v micromamba >/dev/null || return 1
    echo "Installing $* from conda-forge into $folder"
    reason="micromamba could not install it"
    if [ -d "$folder/conda-meta" ]; then verb=install; else verb=create; fi
    micromamba "$verb" --yes --quiet --prefix "$PWD/$folder" --override-channels --channel conda-forge "$@"
}

# llama.cpp's caching changes from build to build. This is the one that the documented figures come from.
have llama-server || set -- "$@" "llama.cpp=${LLAMA_CPP_BUILD:-9222}"
have redis-server || set -- "$@" redis-server
[ $# -eq 0 ] || fetch .tools/engines "$@"

# Beside llama.cpp, Ollama crashes on loading a model. Its build for GPUs would bring gigabytes of CUDA libraries.
if ! have ollama && fetch .tools/ollama "ollama=${OLLAMA_VERSION:-0.24}=cpu*"; then
    mkdir -p "$prefix/bin" && ln -sf ../../ollama/bin/ollama "$prefix/bin/ollama"
fi

# Valkey's package has a redis-server of its own.
if ! { have valkey-server && have docker-compose; } && fetch .tools/valkey valkey-server docker-compose; then
    mkdir -p "$prefix/bin" && ln -sf ../../valkey/bin/valkey-server ../../valkey/bin/docker-compose "$prefix/bin/"
fi

for program in llama-server redis-server ollama valkey-server docker-compose; do
    have "$program" || echo "Tests that need $program will be skipped: it is not on PATH, and $reason."
done
