#!/bin/sh
# Installs mlx-lm into the user's cache folder, once.
#
#     sh scripts/install-mlx-lm.sh PYTHON
set -eu
python=$1
version=0.32.2 # rig/tools.py names the same folder
target="${XDG_CACHE_HOME:-$HOME/.cache}/milepost/mlx-lm-$version"
[ -f "$target/.complete" ] && exit 0

echo "Installing mlx-lm $version into $target"
"$python" -m venv --without-pip "$target"
"$python" -m pip --python "$target/bin/python" install --quiet --no-compile "mlx[cpu]==0.32.5" "mlx-lm==$version"
touch "$target/.complete"
