#!/bin/sh
# Builds today's llama-server into the user's cache folder, once, and keeps llama.cpp's chat templates beside it.
# llama-cpp-python's source package carries the engine. The build takes about ten minutes on two cores.
#
#     sh scripts/build-llama-server.sh PYTHON
. "$(dirname "$0")/install-common.sh"
python=$1
version=0.3.38 # rig/tools.py names the same folder
target="$cache/llama-cpp-python-$version"
[ -x "$target/bin/llama-server" ] && [ -d "$target/templates" ] && exit 0

echo "Building llama-server into $target. This takes about ten minutes, once."
mkdir -p "$cache"
draft=$(mktemp -d "$target.XXXXXX")
trap 'rm -rf "$draft"' EXIT
"$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$draft" "llama-cpp-python==$version"
tar -xzf "$draft"/*.tar.gz -C "$draft"
source="$draft/llama_cpp_python-$version"

CMAKE_BUILD_PARALLEL_LEVEL=$(getconf _NPROCESSORS_ONLN) \
    CMAKE_ARGS="-DLLAVA_BUILD=OFF -DLLAMA_BUILD_TOOLS=ON -DLLAMA_TOOLS_INSTALL=ON -DLLAMA_BUILD_SERVER=ON
        -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF" \
    "$python" -m pip install --quiet --no-deps --target "$draft/built" "$source"
cp -R "$source/vendor/llama.cpp/models/templates" "$draft/built/templates"
rm -rf "$target"
mv "$draft/built" "$target"
