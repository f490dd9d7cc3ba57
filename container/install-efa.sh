#!/bin/sh
# Build step: install release VERSION of AWS's Elastic Fabric Adapter libraries, with their NCCL plugin.
set -eu

folder=$(mktemp -d)
cd "$folder"
apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends curl
curl --fail --silent --show-error --location --output efa.tar.gz \
    "https://efa-installer.amazonaws.com/aws-efa-installer-$1.tar.gz"
tar -xzf efa.tar.gz
cd aws-efa-installer
# The kernel module and the memory limits belong to the host, and a build has no adapter to verify.
DEBIAN_FRONTEND=noninteractive ./efa_installer.sh --yes --skip-kmod --skip-limit-conf --no-verify
ldconfig
rm -rf "$folder" /var/lib/apt/lists/*
