#!/usr/bin/env bash
# Installs the servers that these tests start: SLURM from Debian, and Kubernetes and XRootD from conda-forge into the
# given folder.
set -euo pipefail
tools=$1
PATH=$PATH:/usr/sbin
packages=(munge slurm-client slurmctld slurmd)

from_conda_forge() {
  if ! command -v micromamba >/dev/null; then
    echo "make test-deploy needs micromamba on the PATH, to install kube-apiserver, etcd and xrootd from conda-forge." >&2
    echo "Install it as Mamba's documentation says, or with: conda install -c conda-forge micromamba" >&2
    exit 1
  fi
  micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$@"
}

if [[ ! -x $tools/bin/kube-apiserver || ! -x $tools/bin/etcd ]]; then
  from_conda_forge "$tools" kubernetes-server=1.34 etcd
fi

# It brings a Python of its own, which must stay off the PATH.
if [[ ! -x $tools/bin/xrootd ]]; then
  from_conda_forge "$tools-xrootd" xrootd=5
  ln -sf "$(realpath "$tools-xrootd")/bin/xrootd" "$tools/bin/xrootd"
fi

if ! hash munged sbatch slurmctld slurmd 2>/dev/null; then
  if [[ $EUID -ne 0 ]] || ! command -v apt-get >/dev/null; then
    echo "make test-deploy needs SLURM and munge. On Debian: sudo apt-get install --no-install-recommends ${packages[*]}" >&2
    exit 1
  fi
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
fi
