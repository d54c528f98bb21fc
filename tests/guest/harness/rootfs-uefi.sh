#!/bin/sh
# Change a root folder from rootfs.sh so that systemd-boot boots it. Usage: rootfs-uefi.sh ROOT
set -eu
root=$1

arguments=$(sed -n 's/^GRUB_CMDLINE_LINUX="\(.*\)"$/\1/p' "$root/etc/default/grub")
echo "root=/dev/vda1 ro $arguments quiet" >"$root/etc/kernel/cmdline"
rm "$root/etc/default/grub" "$root/install-grub"

mkdir -p "$root/boot/efi"
echo "/dev/vda2 /boot/efi vfat umask=0077 0 0" >>"$root/etc/fstab"

# Each kernel-install runs depmod, which unpacks every module and is slow under emulation. Keep only
# the modules that this guest uses, now and when its kernel is installed again.
filter=$root/etc/dpkg/dpkg.cfg.d/guest-uefi
echo "path-exclude=*/lib/modules/*/kernel/*" >"$filter"
set --
for kept in arch/x86/kvm/ virt/ drivers/crypto/ccp/ crypto/crc32c lib/crc virtio_blk virtio_net failover \
    fs/ext4/ fs/jbd2/ fs/mbcache fs/fat/ fs/nls/nls_ascii fs/nls/nls_cp437 fs/efivarfs/ fs/autofs/; do
    echo "path-include=*/lib/modules/*/kernel/*$kept*" >>"$filter"
    set -- "$@" ! -path "*$kept*"
done
find "$root"/usr/lib/modules/*/kernel -type f "$@" -delete
chroot "$root" depmod "$(ls "$root/usr/lib/modules")"

# The first boot runs this in place of init. It has no EFI variables, so the firmware later finds the loader by its
# fallback path. Debian's own hook makes the entry.
cat >"$root/install-systemd-boot" <<'END'
#!/bin/sh
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
version=$(uname -r)
mkfs.vfat -F 32 /dev/vda2 && modprobe -a vfat nls_cp437 nls_ascii && mount /boot/efi &&
    bootctl install --no-variables --make-entry-directory=yes &&
    /etc/kernel/postinst.d/zz-systemd-boot "$version" "/boot/vmlinuz-$version" &&
    ls /boot/efi/loader/entries/*.conf && umount /boot/efi &&
    rm /install-systemd-boot && sync && echo guest-has-systemd-boot
echo u >/proc/sysrq-trigger
echo o >/proc/sysrq-trigger
sleep 60
END
chmod +x "$root/install-systemd-boot"
