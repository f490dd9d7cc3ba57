#!/bin/sh
# Make a minimal Debian image that stands in for the CUDA base, and print its name. Needs no container registry.
set -eu

name=wellcar-standin:bookworm

bootstrap() {
    root=$(mktemp -d)
    trap 'rm -rf --one-file-system "$root"' EXIT
    chmod 755 "$root"
    debootstrap --variant=minbase --include=ca-certificates bookworm "$root"
    rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/*
    # A machine with no registry usually reaches packages through a mirror or proxy that only its own bundle trusts.
    cp "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}" "$root/etc/ssl/host-ca.pem"
    tar -C "$root" -c . | docker import \
        --change 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' \
        --change 'ENV SSL_CERT_FILE=/etc/ssl/host-ca.pem PIP_CERT=/etc/ssl/host-ca.pem' - "$name"
}

if ! docker image inspect "$name" >/dev/null 2>&1; then
    if [ "$(id -u)" = 0 ] && command -v debootstrap >/dev/null; then
        bootstrap >&2
    else
        echo "Bootstrapping needs root and debootstrap, so pulling debian:12-slim instead." >&2
        docker pull debian:12-slim >&2
        docker tag debian:12-slim "$name"
    fi
fi
echo "$name"
