#!/bin/sh
# Installs mlx-lm into the user's cache folder, once.
#
#     sh scripts/install-mlx-lm.sh PYTHON
. "$(dirname "$0")/install-common.sh"
python=$1
version=0.32.2
begin_install "mlx-lm-$version" "mlx-lm $version"

"$python" -m venv --without-pip "$target"
"$python" -m pip --python "$target/bin/python" install --quiet --no-compile "mlx[cpu]==0.32.5" "mlx-lm==$version"
finish_install
