#!/bin/sh
# Installs what `make kit` runs into the user's cache folder, once: Helm, a Kubernetes control plane, an OTLP receiver
# and promtool. It needs micromamba, and apt unless promtool is on PATH. It takes about 1 GB.
. "$(dirname "$0")/install-common.sh"
begin_install kit-tools-1 "Helm, Kubernetes, etcd, otel-tui and promtool"

from_conda_forge "$target" kubernetes-helm=4 kubernetes-server=1.34 kubernetes-client=1.34 etcd otel-tui=0.7

# conda-forge has no promtool. Debian's package is only unpacked, since installing it would start a Prometheus.
cd "$target"
if promtool=$(command -v promtool); then
    ln -sf "$promtool" bin/promtool
else
    apt-get download prometheus
    dpkg-deb --fsys-tarfile prometheus_*.deb | tar -x --strip-components=2 ./usr/bin/promtool
    rm prometheus_*.deb
fi
finish_install
