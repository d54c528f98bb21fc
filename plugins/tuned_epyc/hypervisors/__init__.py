"""Reads the definitions of guests, as libvirt, Proxmox and Xen keep them."""
