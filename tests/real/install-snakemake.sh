#!/usr/bin/env bash
# Install Snakemake and its TES plugin into their own environment, unless they are already there:
# install-snakemake.sh [UV [FOLDER]]
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
uv=${1:-$root/.venv/bin/uv} folder=${2:-$root/.tools/snakemake} lock=$root/requirements/snakemake.txt

if ! command -v rsync >/dev/null; then # the storage plugin copies files with it
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends rsync >/dev/null
fi

if cmp --silent "$lock" "$folder/ready" && "$folder/bin/python" -c '' 2>/dev/null; then
    exit
fi

"$uv" venv --quiet --clear --python "$root/.venv/bin/python" "$folder"
"$uv" pip install --quiet --compile-bytecode --python "$folder/bin/python" -r "$lock"
cp "$lock" "$folder/ready"
