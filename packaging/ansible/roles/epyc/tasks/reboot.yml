---
- name: Reboot
  ansible.builtin.reboot:
    reboot_timeout: "{{ epyc_reboot_timeout }}"
    test_command: systemctl is-active multi-user.target
  register: _epyc_boot
  when: epyc_reboot | bool
