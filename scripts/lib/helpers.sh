# shellcheck shell=bash disable=SC2154 # $cache and $apt_advice come from common.sh
# Builds the stock programs that serve a guest's folders, network and containers, which Debian 12 lacks, has too old or links dynamically.

virtiofsd_version=1.14.0

# Builds the stock virtiofsd, and points the cache's link `virtiofsd` at it.
build_virtiofsd() (
    local name=tools/virtiofsd-$virtiofsd_version
    lock "$cache/$name"
    if [ ! -x "$cache/$name/bin/virtiofsd" ]; then
        need cargo gcc seccomp.h cap-ng.h
        say "building virtiofsd in $cache/$name"
        # Our flags for static linking are not for it, and they apply anywhere in the checkout.
        cd /
        unset RUSTFLAGS CARGO_TARGET_DIR
        # It spends its time in system calls, so more optimization would only lengthen the build.
        CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_OPT_LEVEL=1 CARGO_PROFILE_RELEASE_STRIP=true \
            cargo install --quiet --locked --force --root "$cache/$name" "virtiofsd@$virtiofsd_version" >&2 ||
            fail "virtiofsd did not build" "check that cargo can reach its registry, and run scripts/setup"
    fi
    [ "$cache/virtiofsd" -ef "$cache/$name/bin/virtiofsd" ] || ln -sfn "$name/bin/virtiofsd" "$cache/virtiofsd"
)

# Builds the passt of Debian 13's backports, and points the cache's link `passt` at it. Its source package stays beside it.
build_passt() (
    local version name
    use_suite trixie-backports || fail "passt is built from Debian's source, and this system is not Debian" \
        "install your distribution's passt, of 2026-07-28 or later"
    if ! version=$(apt_version passt); then
        fail "apt has no package passt" "$apt_advice"
    fi
    name=tools/passt-${version//[^A-Za-z0-9.+]/-}
    lock "$cache/$name"
    if [ ! -x "$cache/$name/passt" ]; then
        need make gcc dpkg-source
        say "building passt in $cache/$name"
        rm -rf "${cache:?}/$name"
        mkdir -p "$cache/$name/source"
        cd "$cache/$name" || exit
        {
            (cd source && apt-get source -qq --download-only passt) &&
                dpkg-source --no-copy -x source/*.dsc tree &&
                make -C tree passt VERSION="$version" CFLAGS=-fstack-protector-strong LDFLAGS='-s -Wl,-z,relro,-z,now' &&
                mv tree/passt . && rm -r tree
        } &>log || fail "passt did not build" "see $cache/$name/log"
    fi
    [ "$cache/passt" -ef "$cache/$name/passt" ] || ln -sfn "$name/passt" "$cache/passt"
)

# Builds the crun of Debian 13, and points the cache's link `crun` at it. It is static, since a pod's guest has no libraries.
build_crun() (
    local version name
    use_suite trixie || fail "crun is built from Debian's source, and this system is not Debian" \
        "install a static crun, as its makers release it, in PREFIX/libexec/jumpjack"
    if ! version=$(apt_version crun); then
        fail "apt has no package crun" "$apt_advice"
    fi
    name=tools/crun-${version//[^A-Za-z0-9.+]/-}
    lock "$cache/$name"
    if [ ! -x "$cache/$name/crun" ]; then
        need make gcc dpkg-source pkg-config python3 seccomp.h sys/capability.h
        say "building crun in $cache/$name"
        rm -rf "${cache:?}/$name"
        mkdir -p "$cache/$name/source"
        cd "$cache/$name" || exit
        {
            (cd source && apt-get source -qq --download-only crun) &&
                dpkg-source --no-copy -x source/*.dsc tree &&
                (cd tree && ./configure --disable-{systemd,criu,bpf,dl,shared,libcrun,maintainer-mode,dependency-tracking} --enable-embedded-yajl \
                    CFLAGS='-Os -fstack-protector-strong -ffunction-sections' CRUN_LDFLAGS='-all-static -s -Wl,--gc-sections') &&
                make -C tree -j"$(nproc)" &&
                mv tree/crun . && rm -r tree
        } &>log || fail "crun did not build" "see $cache/$name/log"
    fi
    [ "$cache/crun" -ef "$cache/$name/crun" ] || ln -sfn "$name/crun" "$cache/crun"
)

# Builds those of `jumpjack run`. Without Debian's source of passt, the system's own will have to do.
build_helpers() {
    build_passt || say "warning: going on without a passt of our own, which \`jumpjack run --network user\` may need"
    build_virtiofsd
}
