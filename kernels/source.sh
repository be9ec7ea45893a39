# shellcheck shell=bash disable=SC2154 # $cache comes from scripts/lib/common.sh
# Finds Linux source for kernels/build.

# Downloads the newest tarball of SERIES from kernel.org and prints its path.
downloaded_tarball() (
    local series=$1 folder=$cache/tarballs mirror sum name
    mirror=${JUMPJACK_KERNEL_MIRROR:-https://cdn.kernel.org/pub/linux/kernel/v${series%%.*}.x}
    lock "$folder"
    name=$(find "$folder" -name "linux-$series.*.tar.xz" -printf '%f\n' 2>/dev/null | sort -V | tail -n 1) || true
    if [ -z "$name" ]; then
        need curl
        read -r sum name < <(curl -fsSL "$mirror/sha256sums.asc" |
            grep -E "^[0-9a-f]{64}  linux-${series/./\\.}\.[0-9]+\.tar\.xz$" | sort -k2 -V | tail -n 1) ||
            fail "found no Linux $series source in apt or at $mirror" \
                "download a linux-$series tarball, and name it with --source or JUMPJACK_LINUX_SOURCE"
        say "downloading $mirror/$name"
        mkdir -p "$folder"
        curl -fL --progress-bar -o "$folder/part" "$mirror/$name" || fail "cannot download $mirror/$name"
        echo "$sum  $folder/part" | sha256sum --check --status ||
            fail "$mirror/$name does not match its checksum" "run this again"
        mv "$folder/part" "$folder/$name"
    fi
    echo "$folder/$name"
)

# Downloads the upstream tarball of SERIES from Debian's source package, and prints its path.
# Returns 1 where Debian has none.
debians_tarball() (
    local series=$1 folder=$cache/tarballs version tarball
    use_suite "$(suite_of_linux "$series")" || return 1
    version=$(apt-cache madison linux | awk -v prefix="$series." 'index($3, prefix) == 1 { print $3 }' | sort -V | tail -n 1)
    [ -n "$version" ] || return 1
    tarball=$folder/linux_${version%-*}.orig.tar.xz
    lock "$folder"
    if [ ! -f "$tarball" ]; then
        say "downloading Debian's source of Linux ${version%-*}"
        rm -rf "$folder/source.part"
        mkdir -p "$folder/source.part"
        (cd "$folder/source.part" && apt-get source -qq --download-only "linux=$version" >&2) ||
            fail "cannot download the source package linux $version" "$apt_advice"
        mv "$folder/source.part/${tarball##*/}" "$tarball"
        rm -r "$folder/source.part"
    fi
    echo "$tarball"
)

# Prints the tarball to use for SERIES when the user names no source.
default_tarball() {
    local package=linux-source-$1 folder
    if [ -f "/usr/src/$package.tar.xz" ]; then
        echo "/usr/src/$package.tar.xz"
    elif apt_version "$package" >/dev/null; then
        folder=$(unpacked_package "$package") || exit
        echo "$folder/usr/src/$package.tar.xz"
    else
        debians_tarball "$1" || downloaded_tarball "$1"
    fi
}

# Prints a hash that changes when the tarball or tree SOURCE does.
source_key() {
    if [ -d "$1" ]; then
        find "$1" -name .git -prune -o -type f -printf '%p %s %T@\n' | LC_ALL=C sort | short_hash
    else
        short_hash <"$1"
    fi
}

# Prints the tree of SOURCE, unpacking it into the cache under KEY if it is a tarball.
source_tree() (
    local source=$1 unpacked=$1
    if [ ! -d "$source" ]; then
        unpacked=$cache/linux/$2
        lock "$unpacked"
        if [ ! -d "$unpacked" ]; then
            say "unpacking $source"
            rm -rf "$unpacked.part"
            mkdir "$unpacked.part"
            tar -xf "$source" -C "$unpacked.part" --strip-components=1 --no-same-owner ||
                fail "cannot unpack $source" "give a Linux source tarball or tree to --source"
            mv "$unpacked.part" "$unpacked"
        fi
    fi
    [ -f "$unpacked/arch/x86/Kconfig" ] ||
        fail "$source is not Linux source: it has no arch/x86/Kconfig" "give a Linux source tarball or tree to --source"
    echo "$unpacked"
)
