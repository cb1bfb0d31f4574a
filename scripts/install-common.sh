# shellcheck shell=sh
# What the scripts that install things have in common. They source this file.
set -eu
cache="${XDG_CACHE_HOME:-$HOME/.cache}/milepost"

# Sets $target to the folder named $1, which rig/tools.py names too, and says that $2 is being installed there.
# It ends the script instead if an earlier run got as far as `finish_install`.
begin_install() {
    target="$cache/$1"
    if [ -f "$target/.complete" ]; then
        exit 0
    fi
    echo "Installing $2 into $target. This is done once."
}

finish_install() {
    touch "$target/.complete"
}

# Installs the packages after $1 into the folder $1, which may have some already.
from_conda_forge() {
    if [ -d "$1/conda-meta" ]; then verb=install; else verb=create; fi
    micromamba "$verb" --yes --quiet --override-channels --channel conda-forge --prefix "$@"
}

# Prints the folder of the libraries in the virtual environment $target.
site_packages() {
    "$target/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
}
