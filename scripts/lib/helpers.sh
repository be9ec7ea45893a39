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

# build_from_debian PROGRAM SUITE WAY_OUT TOOL...: has compile_PROGRAM make it from the source in SUITE, and points the cache's
# link of that name at it. The source package stays beside it. WAY_OUT is for a system that is not Debian.
build_from_debian() (
    local program=$1 version name
    use_suite "$2" || fail "$program is built from Debian's source, and this system is not Debian" "$3"
    if ! version=$(apt_version "$program"); then
        fail "apt has no package $program" "$apt_advice"
    fi
    name=tools/$program-${version//[^A-Za-z0-9.+]/-}
    lock "$cache/$name"
    if [ ! -x "$cache/$name/$program" ]; then
        need make gcc dpkg-source "${@:4}"
        say "building $program in $cache/$name"
        rm -rf "${cache:?}/$name"
        mkdir -p "$cache/$name/source"
        cd "$cache/$name" || exit
        {
            (cd source && apt-get source -qq --download-only "$program") &&
                dpkg-source --no-copy -x source/*.dsc tree &&
                (cd tree && "compile_$program" "$version") &&
                mv "tree/$program" . && rm -r tree
        } &>log || fail "$program did not build" "see $cache/$name/log"
    fi
    [ "$cache/$program" -ef "$cache/$name/$program" ] || ln -sfn "$name/$program" "$cache/$program"
)

build_passt() { build_from_debian passt trixie-backports "install your distribution's passt, of 2026-07-28 or later"; }

compile_passt() { make passt VERSION="$1" CFLAGS=-fstack-protector-strong LDFLAGS='-s -Wl,-z,relro,-z,now'; }

build_crun() {
    build_from_debian crun trixie "install a static crun, as its makers release it, in PREFIX/libexec/jumpjack" \
        pkg-config python3 seccomp.h sys/capability.h
}

# It is static, since a pod's guest has no libraries.
compile_crun() {
    ./configure --disable-{systemd,criu,bpf,dl,shared,libcrun,maintainer-mode,dependency-tracking} --enable-embedded-yajl \
        CFLAGS='-Os -fstack-protector-strong -ffunction-sections' CRUN_LDFLAGS='-all-static -s -Wl,--gc-sections' &&
        make -j"$(nproc)"
}

# Builds those of `jumpjack run`. Without Debian's source of passt, the system's own will have to do.
build_helpers() {
    build_passt || say "warning: going on without a passt of our own, which \`jumpjack run --network user\` may need"
    build_virtiofsd
}
