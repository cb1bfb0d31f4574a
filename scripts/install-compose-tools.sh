#!/bin/sh
# Installs what `make compose` runs into the user's cache folder, once: podman, Compose, and a small Debian 13, from
# which the tests make their images. It needs root, micromamba and apt. It takes about 400 MB.
. "$(dirname "$0")/install-common.sh"
begin_install compose-tools-1 "podman, Compose and a Debian for images"
from_conda_forge "$target" podman=5 runc docker-compose=5

# debootstrap is only unpacked, and its mounts are private, so the machine stays as it is.
cd "$target"
rm -rf debootstrap debian
apt-get download debootstrap
dpkg-deb --extract debootstrap_*.deb debootstrap
rm debootstrap_*.deb
DEBOOTSTRAP_DIR="$target/debootstrap/usr/share/debootstrap" unshare --mount debootstrap/usr/sbin/debootstrap \
    --variant=minbase --include=python3-venv,redis-server,libgomp1,curl,nftables,aardvark-dns trixie debian >debian.log
rm -r debootstrap debian/var/cache/apt/archives/*.deb debian/var/lib/apt/lists/*

# conda-forge lacks the programs behind podman's published ports and service names. These run on Debian's libraries.
libraries=$(dirname debian/usr/lib/*/libc.so.6)
for program in sbin/nft lib/podman/aardvark-dns; do
    wrapper="bin/$(basename "$program")"
    cat >"$wrapper" <<WRAPPER
#!/bin/sh
exec "$target/$libraries"/ld-linux*.so.* --library-path "$target/$libraries" "$target/debian/usr/$program" "\$@"
WRAPPER
    chmod +x "$wrapper"
done
finish_install
