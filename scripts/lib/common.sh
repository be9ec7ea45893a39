# shellcheck shell=bash
# Shared by the project's scripts: messages, the cache, and Debian's packages.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/jumpjack

# e2fsprogs lives in sbin, which ordinary users do not have on their path.
PATH=$PATH:/usr/sbin:/sbin

say() { printf '%s\n' "$*" >&2; }

# fail CAUSE [WAY_OUT]
fail() {
    say "error: $1"
    [ $# -lt 2 ] || say "help: $2"
    exit 1
}

# shellcheck source=scripts/lib/tools.sh
. "$checkout/scripts/lib/tools.sh"
# shellcheck source=scripts/lib/debian.sh
. "$checkout/scripts/lib/debian.sh"
# shellcheck source=scripts/lib/helpers.sh
. "$checkout/scripts/lib/helpers.sh"

# Holds the lock of PATH until the calling (sub)shell ends, so that two builds can share the cache.
lock() {
    mkdir -p "$(dirname "$1")"
    exec {last_lock}>"$1.lock"
    flock --nonblock "$last_lock" || {
        say "waiting for another process that is making $1"
        flock "$last_lock"
    }
}

# Lets go of the last lock sooner.
unlock() { exec {last_lock}>&-; }

short_hash() { sha256sum | cut -c1-16; }

target_folder() { (cd "$checkout" && realpath -m "${CARGO_TARGET_DIR:-target}/x86_64-unknown-linux-gnu"); }

# Builds the release programs and prints their folder.
build_programs() {
    need cargo
    (cd "$checkout" && cargo build --release --locked -p jumpjack -p jumpjack-vmm -p jumpjack-jailer -p jumpjack-shim >&2) ||
        fail "the programs did not build"
    echo "$(target_folder)/release"
}

# Builds all that `jumpjack run` needs, and sets $programs to the programs' folder.
get_ready_to_run() {
    programs=$(build_programs)
    export JUMPJACK=$programs/jumpjack
    "$checkout/kernels/build" microvm >/dev/null
    "$checkout/rootfs/build" >/dev/null
    build_helpers
    # Where apt has Debian's kernel for the emulated host, the launcher fetches that by itself.
    if ! apt_version linux-image-6.12-amd64 >/dev/null && ! apt_version linux-image-amd64 >/dev/null; then
        "$checkout/kernels/build" host >/dev/null
    fi
}

# Prints the path of a Python, kept in the cache, that has the packages in the requirements FILEs.
python_with() (
    local folder file options=()
    need python3
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        fail "$(python3 --version) is too old" "put Python 3.11 or later on the path"
    folder=$cache/python/$({ cat "$@" && python3 -VV; } | short_hash)
    lock "$folder"
    if [ ! -e "$folder/ready" ]; then
        say "installing Python packages in $folder"
        for file in "$@"; do options+=(--requirement "$file"); done
        python3 -m venv --clear "$folder" >&2 || fail "Python cannot make an environment" "run scripts/setup --tests"
        "$folder/bin/pip" install --quiet --disable-pip-version-check "${options[@]}" >&2 ||
            fail "cannot install the packages in $*" "check that pip can reach its index"
        touch "$folder/ready"
    fi
    echo "$folder/bin/python"
)

# The Python of the benchmarks' tests and linters.
python_for_tests() { python_with "$checkout"/bench/requirements{,-dev}.txt; }

# Prints the path of cargo-deny: the one on the path, else one that is installed in the cache.
cargo_deny() (
    local version=0.19.0 folder
    command -v cargo-deny && return
    folder=$cache/tools/cargo-deny-$version
    lock "$folder"
    if [ ! -x "$folder/bin/cargo-deny" ]; then
        say "installing cargo-deny in $folder"
        rm -rf "$folder"
        # Building it takes minutes, so a ready one comes first.
        { command -v micromamba && micromamba create --yes --quiet --prefix "$folder" --channel conda-forge "cargo-deny=$version"; } >&2 ||
            (cd / && cargo install --locked --debug --root "$folder" "cargo-deny@$version" >&2) ||
            fail "cannot install cargo-deny" "install it yourself, and put it on the path"
    fi
    echo "$folder/bin/cargo-deny"
)

# Prints a folder, kept in the cache, with the kubelet, the API server and kubectl.
kubernetes_programs() (
    local version=1.34.3 folder
    folder=$cache/tools/kubernetes-$version
    lock "$folder"
    if [ ! -e "$folder/ready" ]; then
        need micromamba
        say "installing Kubernetes in $folder"
        rm -rf "$folder"
        micromamba create --yes --quiet --prefix "$folder" --channel conda-forge kubernetes-{server,node,client}="$version" >&2 ||
            fail "cannot install Kubernetes" "check that micromamba can reach conda-forge"
        touch "$folder/ready"
    fi
    echo "$folder/bin"
)

# Prints the path of the conformance suite of cri-tools, which is built in the cache.
critest() (
    local version=1.34.0 folder
    folder=$cache/tools/cri-tools-$version
    lock "$folder"
    if [ ! -x "$folder/critest" ]; then
        need go
        say "building critest in $folder"
        rm -rf "$folder"
        (cd / && go mod download "sigs.k8s.io/cri-tools@v$version" >&2) || fail "cannot get cri-tools" "check that go can reach its proxy"
        cp -R --no-preserve=mode "$(go env GOMODCACHE)/sigs.k8s.io/cri-tools@v$version" "$folder"
        (cd "$folder" && CGO_ENABLED=0 go test -c -mod=mod -vet=off -ldflags=-s -o critest ./cmd/critest >&2) || fail "critest did not build"
    fi
    echo "$folder/critest"
)
