# shellcheck shell=bash
# The tools that the scripts run, and which form of scripts/setup installs each.

# COMMAND:PACKAGE, or HEADER:PACKAGE for a library.
tools_for_guests=(
    bc:bc bison:bison curl:curl dos2unix:dos2unix dpkg-shlibdeps:dpkg-dev flex:flex gcc:build-essential make:build-essential
    mke2fs:e2fsprogs gelf.h:libelf-dev openssl/evp.h:libssl-dev lz4:lz4 openssl:openssl
    qemu-system-x86_64:qemu-system-x86 xz:xz-utils lzma:xz-utils zstd:zstd
    dpkg-source:dpkg-dev seccomp.h:libseccomp-dev cap-ng.h:libcap-ng-dev sys/capability.h:libcap-dev pkg-config:pkgconf
)
tools_for_tests=(
    bzip2:bzip2 gdb:gdb ip:iproute2 lzop:lzop nft:nftables patch:patch perf:linux-perf shellcheck:shellcheck
    qemu-img:qemu-utils qemu-nbd:qemu-utils qemu-storage-daemon:qemu-system-common umoci:umoci zip:zip
    git:git newuidmap:uidmap podman:podman skopeo:skopeo nsenter:util-linux setpriv:util-linux unshare:util-linux
    lintian:lintian systemd-analyze:systemd nbdcopy:libnbd-bin veritysetup:cryptsetup-bin fio:fio sqlite3:sqlite3
    iptables:iptables pgrep:procps script:bsdutils
)

has_tool() {
    case $1 in
    *.h) gcc -E -include "$1" -x c /dev/null &>/dev/null ;;
    *) command -v "$1" >/dev/null ;;
    esac
}

# Fails unless each TOOL is there. It names all that are missing, and one command that installs them.
need() {
    local tool missing=() way_out="run scripts/setup"
    for tool in "$@"; do has_tool "$tool" || missing+=("$tool"); done
    [ ${#missing[@]} -gt 0 ] || return 0
    for tool in "${missing[@]}"; do
        if [ "$tool" = cargo ]; then
            way_out="get Rust from https://rustup.rs"
            break
        elif [[ " ${tools_for_tests[*]}" == *" $tool:"* ]]; then
            way_out="run scripts/setup --tests"
        elif [[ " ${tools_for_guests[*]}" != *" $tool:"* ]]; then
            way_out="install $tool with this system's package manager"
            break
        fi
    done
    fail "not installed: ${missing[*]}" "$way_out"
}

# What every build of a kernel runs.
need_kernel_tools() { need make gcc flex bison bc dos2unix flock xz gelf.h openssl/evp.h "$@"; }
