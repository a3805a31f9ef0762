#!/usr/bin/env bash
# Install local-bigquery into its own environment: install-emulator.sh UV FOLDER
set -euo pipefail
uv=$1 folder=$2

python313() {
    local candidate
    for candidate in python3.13 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.13*/bin/python; do
        "$candidate" -c 'import sys; print(sys.executable)' 2>/dev/null && return
    done
    if command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --prefix "$PWD/$folder-python" --channel conda-forge python=3.13 >&2
        echo "$PWD/$folder-python/bin/python"
    else
        echo 3.13 # uv downloads it
    fi
}

"$uv" venv --quiet --clear --python "$(python313)" "$folder"
"$uv" pip install --quiet --compile-bytecode --python "$folder/bin/python" -r requirements/emulator.txt

# The emulator is started with this folder as its HOME, where DuckDB looks for extensions.
place=$("$folder/bin/python" -c \
    'import duckdb; print("v" + duckdb.__version__ + "/" + duckdb.sql("PRAGMA platform").fetchone()[0])')
mkdir -p "$folder/.duckdb/extensions/$place"
find "$folder/lib" -name '*.duckdb_extension' -exec cp {} "$folder/.duckdb/extensions/$place" \;
