#!/bin/sh
# Installs SGLang for the CPU into the user's cache folder, once. It takes about 3 GB.
# Its native kernels are left out, so it runs only attention models, slowly, and is for tests only.
#
#     sh scripts/install-sglang.sh PYTHON
. "$(dirname "$0")/install-common.sh"
python=$1
version=1.0.1
begin_install "sglang-$version" "SGLang $version"

[ -x "$target/bin/pip" ] || "$python" -m venv "$target"
"$target/bin/pip" install --quiet --no-compile torch==2.13.0 uv
install() {
    "$target/bin/uv" pip install --quiet --python "$target/bin/python" "$@"
}

# The wheel asks for CUDA's libraries. These are what it imports on a CPU, and none may replace torch.
printf '%s; sys_platform=="never"\n' torch torchvision torchaudio torchcodec >"$target/skipped.txt"
install --override "$target/skipped.txt" \
    aiohttp anthropic apache-tvm-ffi==0.1.11 blake3 compressed-tensors==0.18.0 dill distro easydict einops fastapi gguf \
    interegular IPython llguidance 'meteorjson<4' mistral_common msgspec numba==0.65.1 numpy nvidia-ml-py openai==2.8.0 \
    openai-harmony==0.0.4 orjson packaging partial_json_parser 'pillow<13' prometheus-client protobuf psutil pybase64 \
    pydantic python-dateutil python-multipart pyzmq regex requests scipy sentencepiece setproctitle soundfile tiktoken \
    tokenizers==0.23.2 tqdm transformers==5.19.0 triton uvicorn uvloop watchfiles xgrammar==0.2.9 xxhash zstandard
install --no-deps "sglang==$version" torchvision==0.28.0

packages=$(site_packages)
# This module registers operators that torch lacks on a CPU. It is removed first, since uv links files from its cache.
rm "$packages/torchvision/_meta_registrations.py"
touch "$packages/torchvision/_meta_registrations.py"
cat >"$packages/sgl_kernel.py" <<'PYTHON'
def __getattr__(name):  # lets imports of the native kernels succeed; none is called on a CPU
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(name)

    return missing
PYTHON
finish_install
