#!/bin/sh
# Change a root folder from rootfs.sh so that GRUB boots it from BLS entries, as on RHEL. Usage: rootfs-bls.sh ROOT
set -eu
root=$1

# An entry's id starts with the machine's id, and upstream's GRUB takes a default that starts with a digit for a number.
sed -i 's/^./e/' "$root/etc/machine-id"
machine=$(cat "$root/etc/machine-id")
version=$(ls "$root/usr/lib/modules")

sed -i 's/^GRUB_DEFAULT=.*/GRUB_DEFAULT=saved\nGRUB_ENABLE_BLSCFG=true/' "$root/etc/default/grub"
arguments="root=/dev/vda1 ro $(sed -n 's/^GRUB_CMDLINE_LINUX="\(.*\)"$/\1/p' "$root/etc/default/grub") quiet"

# Upstream's grub-mkconfig knows nothing of BLS.
cat >"$root/etc/grub.d/10_linux" <<'END'
#!/bin/sh
set -e
. "$pkgdatadir/grub-mkconfig_lib"
prepare_grub_to_access_device "$GRUB_DEVICE_BOOT"
echo insmod blsuki
echo blscfg
END

# Upstream's blscfg looks only in /loader/entries, as if /boot were a file system of its own.
mkdir -p "$root/boot/loader/entries" "$root/boot/grub"
ln -s boot/loader "$root/loader"

# entry NAME OPTIONS. Every entry boots the same kernel.
entry() {
    cat >"$root/boot/loader/entries/$machine-$1.conf" <<END
title Debian ($1)
version $1
linux /boot/vmlinuz-$version
initrd /boot/initrd.img-$version \$tuned_initrd
options $2
grub_users \$grub_users
grub_arg --unrestricted
grub_class debian
END
}

# The first in the menu is written as on RHEL 8. The second, which is the default, is written as on RHEL 9.
entry 99.0.0-1-amd64 "\$kernelopts"
entry "$version" "$arguments entry=saved \$tuned_params"
entry 0-rescue "$arguments entry=rescue"
chroot "$root" grub-editenv /boot/grub/grubenv set "saved_entry=$machine-$version" "kernelopts=$arguments entry=newest"
