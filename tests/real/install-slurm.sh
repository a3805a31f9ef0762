#!/usr/bin/env bash
# Install what tests/real needs, on Debian or Ubuntu, unless it is already there.
set -euo pipefail
PATH=$PATH:/usr/sbin
for program in slurmctld slurmd slurmdbd sacct mariadbd munged ip unshare; do
    if ! command -v "$program" >/dev/null; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
            slurmctld slurmd slurmdbd slurm-client mariadb-server munge iproute2 util-linux >/dev/null
        break
    fi
done
