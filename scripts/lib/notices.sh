# shellcheck shell=bash disable=SC2154 # $cache, $programs and $virtiofsd_version come from common.sh
# The legal notices of a package, whose programs and images hold other people's work.

copyright() {
    local linux busybox
    linux=$("$programs/jumpjack" kernel inspect "$cache/microvm" | grep -m1 -oE '[0-9]+\.[0-9]+\.[0-9]+')
    busybox=$("$(dirname "$(realpath "$cache/busybox.ext4")")/root/bin/busybox" | sed -n 1p)
    cat <<END
Copyright $(date -u -d "@$SOURCE_DATE_EPOCH" +%Y) the jumpjack authors. Licensed under the Apache License, Version 2.0. The licences'
texts are beside this file or, for the Debian package, in /usr/share/common-licenses/Apache-2.0,
/usr/share/common-licenses/GPL-2 and /usr/share/common-licenses/LGPL-2.1.

The jumpjack programs are linked statically with the Rust crates in THIRD-PARTY, with Rust's
standard library (MIT or Apache-2.0), and with $(getconf GNU_LIBC_VERSION) (LGPL-2.1-or-later).

libexec/jumpjack/virtiofsd is virtiofsd $virtiofsd_version, unmodified (Apache-2.0 AND BSD-3-Clause).
THIRD-PARTY-virtiofsd has its notices and those of the crates in it. It also holds Rust's standard
library, and uses the system's C library, libgcc, libseccomp and libcap-ng.

libexec/jumpjack/passt, if it is there, is a separate work (GPL-2.0-or-later AND BSD-3-Clause). It was
built from Debian's source package in passt-source, which also has its notices.

libexec/jumpjack/crun is a separate work (GPL-2.0-or-later, with parts under LGPL-2.1-or-later and ISC).
It was built from Debian's source package in crun-source, which also has its notices. It is linked
statically with the C library, libseccomp (LGPL-2.1) and libcap (BSD-3-Clause or GPL-2.0).

The images in share/jumpjack are separate works under the GNU GPL, version 2.
Whoever passes them on must also offer their source.

  microvm       Linux $linux, unmodified, built by kernels/build with microvm.config
  host          if present: likewise, with kernels/configs/host.config added
  busybox.ext4  $busybox
END
}

# Each crate that is built into the programs of the current folder, with the licence files that it came with.
# The arguments choose the programs, as for cargo.
crate_licences() {
    local target=x86_64-unknown-linux-gnu folders name version licence folder
    folders=$(cargo metadata --locked --format-version 1 --filter-platform $target | grep -oP '"manifest_path":"\K[^"]+(?=/Cargo.toml")')
    cargo tree --locked --target $target --edges normal,no-proc-macro --prefix none --no-dedupe --format '{p} {l}' \
        "$@" | grep -v -e '^jumpjack' -e '^$' | sed 's| (/.*) | |' | LC_ALL=C sort -u |
        while read -r name version licence; do
            printf '\n======== %s %s: %s\n\n' "$name" "$version" "$licence"
            folder=$(awk -F/ -v last="$name-${version#v}" '$NF == last' <<<"$folders")
            find "$folder" -maxdepth 1 -type f \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' \) -print0 |
                LC_ALL=C sort -z | xargs -0 -r cat
        done
}

# The same for virtiofsd, by the lock file in the source that it was built from.
virtiofsd_licences() (
    local crate=virtiofsd@$virtiofsd_version sources
    cd / || exit
    # This unpacks the source again if cargo has dropped it since the build.
    cargo info --quiet "$crate" >/dev/null || fail "cannot get the source of $crate" "check that cargo can reach its registry"
    sources=("${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"virtiofsd-$virtiofsd_version")
    cd "${sources[0]}" || fail "cargo has not unpacked $crate" "set CARGO_HOME to the folder that cargo uses"
    crate_licences -p virtiofsd
)
