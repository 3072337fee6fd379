# shellcheck shell=bash
# Helpers for the tiers. A tier starts with `. tests/tiers/lib.sh`.
#
# Each need_* function does nothing when its tools are there already, and skips the tier when it
# cannot install them. Call them directly, never inside $(...), where a skip would be lost.
set -euo pipefail

TARGET=$(realpath -m "${CARGO_TARGET_DIR:-target}")
# Several checkouts can share one folder of tools.
TOOLS=${RALLIER_TEST_TOOLS:-$TARGET/tools}
mkdir -p "$TOOLS"

step() { echo "--- $*"; }

skip() {
    echo "skipped: $*" >&2
    exit 77
}

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# as_root CMD...: asks for no password, since a tier has no terminal.
as_root() {
    if ((EUID == 0)); then "$@"; else sudo -n "$@"; fi
}

# project_files PATTERN...: tracked files and new ones, each ended by a zero byte, for `xargs -0`.
project_files() {
    local file
    git ls-files -z --cached --others --exclude-standard -- "$@" | while IFS= read -rd '' file; do
        if [[ -f $file ]]; then printf '%s\0' "$file"; fi
    done
}

# install_once NAME CMD...: runs CMD, unless this same CMD was the last to succeed under NAME.
install_once() {
    local name=$1 stamp=$TOOLS/$1.installed log=$TOOLS/$1.log
    shift
    {
        flock 7
        [[ -e $TOOLS/$name && -f $stamp && $(<"$stamp") == "$*" ]] && return
        step "installing $name"
        rm -rf "${TOOLS:?}/$name" "$stamp"
        if ! "$@" >"$log" 2>&1 7>&-; then
            tail -n 20 "$log" >&2
            skip "could not install $name"
        fi
        echo "$*" >"$stamp"
    } 7>"$TOOLS/$name.lock"
}

# need_apt PACKAGE...: Debian packages, installed on the system.
need_apt() {
    local package missing=()
    command -v dpkg-query >/dev/null || skip "these Debian packages are needed: $*"
    for package in "$@"; do
        [[ $(dpkg-query -Wf '${db:Status-Status}\n' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    step "installing ${missing[*]}"
    local apt=(as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    local install=("${apt[@]}" install -y --no-install-recommends "${missing[@]}")
    # The package lists may be absent or stale.
    "${install[@]}" &>/dev/null || { "${apt[@]}" update && "${install[@]}" >/dev/null; } ||
        skip "could not install; run: sudo apt-get install ${missing[*]}"
}

make_venv() {
    python3 -m venv "$1" && "$1/bin/python" -m pip install --quiet "${@:2}"
}

# need_pip NAME REQUIREMENT...: a virtual environment in $TOOLS/NAME.
need_pip() {
    install_once "$1" make_venv "$TOOLS/$1" "${@:2}"
}

make_conda_environment() {
    local conda
    if ! conda=$(type -P micromamba || type -P mamba || type -P conda); then
        echo "packages from conda-forge need micromamba, mamba or conda on PATH"
        return 1
    fi
    "$conda" create --yes --quiet --override-channels --channel conda-forge --prefix "$@"
}

# need_conda NAME PACKAGE...: packages from conda-forge in $TOOLS/NAME.
need_conda() {
    install_once "$1" make_conda_environment "$TOOLS/$1" "${@:2}"
}

# need_torch: Python 3.12 with PyTorch, NumPy and pip. Sets TORCH_PYTHON; torchrun is beside it.
need_torch() {
    need_conda torch python=3.12 pytorch-cpu numpy pip
    export TORCH_PYTHON=$TOOLS/torch/bin/python
}

# need_torch_with NAME REQUIREMENT...: a virtual environment in $TOOLS/NAME that also sees PyTorch.
# Tiers share PyTorch's own environment, so they install nothing there.
need_torch_with() {
    need_torch
    install_once "$1" make_torch_venv "$TOOLS/$1" "${@:2}"
}

make_torch_venv() {
    "$TORCH_PYTHON" -m venv --system-site-packages "$1" &&
        { (($# == 1)) || "$1/bin/python" -m pip install --quiet "${@:2}"; }
}

# need_mpi openmpi|mpich: that MPI, with mpirun and mpicc in $TOOLS/NAME/bin.
need_mpi() {
    need_conda "$1" "$1=5"
}

# build_everything: every program and plugin, in $TARGET/debug. These are the flags of the rust
# tier, so nothing is compiled twice.
build_everything() {
    cargo build --locked --workspace --all-features --all-targets
}
