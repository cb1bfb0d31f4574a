#!/bin/sh
# Installs what `make kit` runs into the user's cache folder, once: Helm, a Kubernetes control plane, an OTLP receiver
# and promtool. It needs micromamba, and apt unless promtool is on PATH. It takes about 1 GB.
set -eu
target="${XDG_CACHE_HOME:-$HOME/.cache}/milepost/kit-tools-1" # rig/tools.py names the same folder
[ -f "$target/.complete" ] && exit 0

echo "Installing Helm, Kubernetes, etcd, otel-tui and promtool into $target."
[ -x "$target/bin/otel-tui" ] || micromamba create --yes --quiet --prefix "$target" --override-channels \
    --channel conda-forge kubernetes-helm=4 kubernetes-server=1.34 kubernetes-client=1.34 etcd otel-tui=0.7

# conda-forge has no promtool. Debian's package is only unpacked, since installing it would start a Prometheus.
cd "$target"
if promtool=$(command -v promtool); then
    ln -sf "$promtool" bin/promtool
else
    apt-get download prometheus
    dpkg-deb --fsys-tarfile prometheus_*.deb | tar -x --strip-components=2 ./usr/bin/promtool
    rm prometheus_*.deb
fi
touch .complete
