# shellcheck shell=bash disable=SC2154 # the variables come from kernels/build
# The benchmarks' kernels, for kernels/build: patched to write markers, and packed in every way.

patches=("$here"/patches/*.patch)

# Prints the settings that pack a bzImage for LOADER; fails if there is no such loader.
loader_settings() {
    case $1 in
    gzip | bzip2 | lzma | xz | lzo | lz4 | zstd) echo "CONFIG_KERNEL_${1^^}=y" ;;
    none) echo CONFIG_KERNEL_UNCOMPRESSED=y ;;
    none-optimized) printf '%s\n' CONFIG_KERNEL_UNCOMPRESSED=y CONFIG_KERNEL_IN_PLACE=y ;;
    *) return 1 ;;
    esac
}

# Prints a patched copy of TREE, which it keeps in the cache under KEY.
patched_tree() (
    local plain=$1 copy=$cache/linux/$2 patch
    lock "$copy"
    if [ ! -d "$copy" ]; then
        need patch
        rm -rf "$copy.part"
        # Links will do, since patch replaces a file and never writes into it.
        cp -al "$plain/." "$copy.part" 2>/dev/null || { rm -rf "$copy.part" && cp -a "$plain/." "$copy.part"; }
        for patch in "${patches[@]}"; do
            patch --directory "$copy.part" --strip 1 --fuzz 0 --batch --no-backup-if-mismatch --quiet <"$patch" >&2 ||
                fail "${patch##*/} does not apply to $plain" "the patches are for Linux 6.12; leave out --source and --linux"
        done
        mv "$copy.part" "$copy"
    fi
    echo "$copy"
)

without_packing() { grep -v -E '^(# )?CONFIG_KERNEL_(GZIP|BZIP2|LZMA|XZ|LZO|LZ4|ZSTD)[= ]' <<<"$1" || true; }

# pack LOADER FILE: packs the kernel that is in the build folder anew.
pack() {
    base_settings=$(without_packing "$base_settings")
    settings=$(without_packing "$settings" && loader_settings "$1")
    build "packing the $name kernel for the $1 loader"
    cp "$folder/arch/x86/boot/bzImage" "$2.part"
    mv "$2.part" "$2"
}
