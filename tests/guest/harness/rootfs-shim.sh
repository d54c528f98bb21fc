#!/bin/sh
# Change a root folder from rootfs.sh so that shim and the signed GRUB boot it. Usage: rootfs-shim.sh ROOT
set -eu
root=$1

rm "$root/install-grub"
mkdir -p "$root/boot/efi"
echo "/dev/vda2 /boot/efi vfat umask=0077 0 0" >>"$root/etc/fstab"

# The first boot runs this in place of init. It has no EFI variables, so the firmware later finds shim by its
# fallback path.
cat >"$root/install-shim" <<'END'
#!/bin/sh
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
mkfs.vfat -F 32 /dev/vda2 && modprobe -a vfat nls_cp437 nls_ascii && mount /boot/efi &&
    grub-install --target=x86_64-efi --uefi-secure-boot --no-nvram --force-extra-removable &&
    cmp /usr/lib/shim/shimx64.efi.signed /boot/efi/EFI/BOOT/BOOTX64.EFI && update-grub && umount /boot/efi &&
    rm /install-shim && sync && echo guest-has-shim
echo u >/proc/sysrq-trigger
echo o >/proc/sysrq-trigger
sleep 60
END
chmod +x "$root/install-shim"
