# shellcheck shell=sh
# What the scripts in this folder share. They run from the top of the source tree.

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo "$@"
    else
        refuse "Installing packages needs root, and there is no sudo." "Run this as root, or install sudo."
    fi
}

# Sets $scratch to a private folder, which is deleted when the script ends.
make_scratch() {
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    trap 'exit 130' INT TERM
}

# quietly COMMAND...: shows the output only if the command fails.
quietly() {
    "$@" >"$scratch/log" 2>&1 || {
        cat "$scratch/log" >&2
        return 1
    }
}

# publish FOLDER SUFFIX FILE...: moves each file into FOLDER atomically, and deletes our older files with that suffix.
publish() (
    folder=$1 suffix=$2
    shift 2
    mkdir -p "$folder"
    exec 9<"$folder"
    flock 9
    for file; do
        cp "$file" "$folder/.incoming"
        mv "$folder/.incoming" "$folder/${file##*/}"
        echo "$folder/${file##*/}"
    done
    for old in "$folder/$NAME"*"$suffix"; do
        case "$* " in *"/${old##*/} "*) ;; *) rm "$old" ;; esac
    done
)

# The timestamp for packages. It is the last commit's, so that a rebuild gives the same files.
source_date() {
    echo "${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}"
}

maintainer() {
    sed -n 's/^Maintainer: //p' packaging/debian/control
}

# refuse PROBLEM FIX
refuse() {
    printf '%s\n' "$@" >&2
    exit 2
}
