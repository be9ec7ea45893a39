# shellcheck shell=bash disable=SC2154 # $cache comes from common.sh
# Gets Debian's packages into the cache, without installing them.

apt_index=$cache/apt-index
apt_advice="run apt-get update"

# Prints the version of PACKAGE that apt would install; fails where apt has none.
apt_version() {
    command -v apt-cache >/dev/null || return 1
    # Container images turn apt's index off, and each question then takes seconds.
    LC_ALL=C apt-cache -o Dir::Cache::pkgcache="$apt_index" policy "$1" 2>/dev/null |
        awk -v heading="$1:" '
            # Given a name that it does not know, apt lists every package that contains it.
            /^[^ ]/ { is_ours = $0 == heading }
            is_ours && $1 == "Candidate:" && $2 != "(none)" { print $2; found = 1 }
            END { exit !found }'
}

# Downloads PACKAGE and unpacks it into the cache, without installing it. Prints the folder.
unpacked_package() (
    local package=$1 version folder
    version=$(apt_version "$package") || fail "apt has no package $package" "$apt_advice"
    folder=$cache/packages/${package}_${version//[^A-Za-z0-9.+]/-}
    lock "$folder"
    if [ ! -d "$folder" ]; then
        say "downloading $package $version"
        rm -rf "$folder.part"
        mkdir -p "$folder.part"
        cd "$folder.part" || exit
        apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$package" >&2 ||
            fail "cannot download $package" "$apt_advice"
        dpkg-deb -x ./*.deb . || fail "cannot unpack $package into $folder.part"
        rm ./*.deb
        mv "$folder.part" "$folder"
    fi
    echo "$folder"
)

# Prints NAME=VERSION for each PACKAGE and all that they depend on. Call it after use_suite.
with_dependencies() {
    apt-get install --simulate --no-install-recommends -o Dir::Cache::pkgcache="$apt_index" "$@" |
        awk '$1 == "Inst" { print $2 "=" substr($3, 2) }' | sort || fail "apt cannot choose the packages" "$apt_advice"
}

# unpack_packages FOLDER PACKAGE...: apt checks each download against Debian's signed lists.
unpack_packages() (
    local file
    downloads=$(mktemp -d "$1.debs-XXXXXX")
    trap 'rm -rf "$downloads"' EXIT
    cd "$downloads" || exit
    apt-get download -qq "${@:2}" >&2 || fail "cannot download Debian's packages" "$apt_advice"
    for file in *.deb; do dpkg-deb -x "$file" "$1"; done
)

# Points apt at SUITE of the system's Debian mirror until the calling subshell ends. The lists are
# kept in the cache, so the system's own stay as they are. Returns 1 on any other system.
use_suite() {
    local suite=$1 folder=$cache/apt/$1 mirror
    command -v apt-get >/dev/null || return 1
    # shellcheck disable=SC2016 # apt expands this itself
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)
    [ -n "$mirror" ] || return 1
    (
        lock "$folder"
        [ -z "$(find "$folder/updated" -mtime -1 2>/dev/null)" ] || exit 0
        mkdir -p "$folder/lists/partial"
        printf '%s [arch=amd64 signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] %s %s main\n' \
            deb "$mirror" "$suite" deb-src "$mirror" "$suite" >"$folder/sources.list"
        printf '%s "%s";\n' Dir::Etc::sourcelist "$folder/sources.list" Dir::Etc::sourceparts /dev/null \
            Dir::State::lists "$folder/lists" Dir::State::status /dev/null Dir::Cache "$folder" \
            APT::Sandbox::User "$(id -un)" >"$folder/apt.conf"
        # The system's hooks are for its own lists, and need root.
        printf '#clear APT::Update::%s;\n' Pre-Invoke Post-Invoke Post-Invoke-Success >"$folder/no-hooks.conf"
        # Without a network apt warns and keeps the lists that it has, which still name what is cached.
        APT_CONFIG=$folder/apt.conf apt-get update -qq -c "$folder/no-hooks.conf" >&2 || exit
        [ -z "$(find "$folder/lists" -name '*Release')" ] || touch "$folder/updated"
    ) || return 1
    export APT_CONFIG=$folder/apt.conf
    apt_index=$folder/index
    apt_advice="remove $folder, which holds the lists of $suite, and run this again"
}

# Prints the suite of Debian that carries Linux SERIES.
suite_of_linux() {
    case $1 in
    6.1) echo bookworm ;;
    6.12) echo trixie ;;
    *) echo trixie-backports ;;
    esac
}
