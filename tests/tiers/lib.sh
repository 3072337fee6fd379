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
# Most of a run's builds happen once, and saving their state for a next one makes them a quarter slower.
export CARGO_INCREMENTAL=${CARGO_INCREMENTAL:-0}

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

# need_torch: the oldest PyTorch that the backend takes, with NumPy and pip. Sets TORCH_PYTHON; torchrun is beside it.
need_torch() {
    need_conda torch python=3.13 pytorch-cpu=2.14.1 numpy pip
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

# need_newest_torch: what `pip install torch` gives, with pytest and the frameworks that are tested
# on it. Sets NEWEST_PYTHON.
need_newest_torch() {
    need_pip newest --no-compile torch numpy pytest expecttest transformers accelerate lightning
    export NEWEST_PYTHON=$TOOLS/newest/bin/python
    # Only the modules that get imported are compiled, and only once.
    export PYTHONPYCACHEPREFIX=$TOOLS/pycache PYTHONDONTWRITEBYTECODE=
}

# need_linters: ruff and mypy, in $TOOLS/lint/bin.
need_linters() {
    need_pip lint 'ruff==0.17.*' 'mypy==2.5.*'
}

# need_rust_target TARGET core|std: lets cargo build for TARGET. Where rustup cannot add it, cargo
# builds that library from source.
need_rust_target() {
    [[ -d $(rustc --print target-libdir --target "$1") ]] || rustup target add "$1" 2>/dev/null || {
        need_conda rust-src --no-deps "rust-src=$(rustc --version | cut -d ' ' -f 2)"
        export RUSTC_BOOTSTRAP=1 CARGO_UNSTABLE_BUILD_STD=$2
        export __CARGO_TESTS_ONLY_SRC_ROOT=$TOOLS/rust-src/lib/rustlib/src/rust/library
    }
}

# need_mpi openmpi|mpich: that MPI, with mpirun and mpicc in $TOOLS/NAME/bin.
need_mpi() {
    need_conda "$1" "$1=5"
}

# Every tier passes cargo these flags, so nothing is compiled twice. Only pip builds the wheel.
EVERYTHING=(--locked --workspace --exclude rallier-python --all-features)

# build_everything: every program and plugin, in $TARGET/debug.
build_everything() {
    cargo build "${EVERYTHING[@]}" --all-targets
}

# need_wheel: builds and installs python/ as pip does for users, but in the dev profile. Puts it on
# PYTHONPATH, so any environment sees it, and its `rallier` command in $TARGET/wheel/bin. Sets
# WHEEL_PYTHON, which has PyTorch, NumPy and pytest.
need_wheel() {
    need_torch_with wheel 'maturin>=1.10,<2' pytest expecttest
    install_once cloudpickle "$TORCH_PYTHON" -m pip install --target "$TOOLS/cloudpickle" cloudpickle
    export WHEEL_PYTHON=$TOOLS/wheel/bin/python PYTHONPATH=$TARGET/wheel:$TOOLS/cloudpickle
    step "building the wheel"
    PATH=$TOOLS/wheel/bin:$PATH CARGO_TARGET_DIR=$TARGET \
        MATURIN_PEP517_ARGS="--locked --profile dev --compression-method stored" \
        "$WHEEL_PYTHON" -m pip install --quiet --no-build-isolation --no-index --no-deps --upgrade \
        --root-user-action ignore --target "$TARGET/wheel" ./python || fail "building the wheel"
}

# offline CMD...: runs CMD in a network namespace that has only loopback.
offline() {
    local isolate=(unshare --net)
    ((EUID == 0)) || isolate+=(--map-root-user)
    "${isolate[@]}" true || skip "making namespaces needs root, or unprivileged user namespaces"
    PATH=$PATH:/usr/sbin:/sbin "${isolate[@]}" sh -ec 'ip link set lo up; exec "$@"' sh "$@"
}

# test_program NAME: the path of the built tests of that integration test, or of that library.
test_program() {
    cargo test "${EVERYTHING[@]}" --no-run 2>&1 | sed -n "s|^ *Executable .* (\(.*/$1-[0-9a-f]*\))$|\1|p" |
        head -n 1 | xargs realpath
}

# says PATTERN CMD...: CMD succeeds, and prints a line that matches.
says() {
    local said
    said=$("${@:2}" 2>&1) && grep -Eq -- "$1" <<<"$said" || fail "expected success and \"$1\": $said"
}

# fails_with TEXT CMD...: CMD fails without crashing, and prints TEXT.
fails_with() {
    local said status=0
    said=$("${@:2}" 2>&1) || status=$?
    ((status == 1 || status == 2)) && [[ $said == *"$1"* ]] || fail "expected \"$1\", not status $status: $said"
}

# need_onnx: sets ONNX_PYTHON, which has PyTorch, transformers, ONNX and its runtime.
need_onnx() {
    need_torch_with onnx --no-compile onnx onnxruntime onnxscript transformers pytest
    export ONNX_PYTHON=$TOOLS/onnx/bin/python
}
