---
# This comes before the reboot, so that no host of the batch reboots if one host fails.
- name: Require a clean result or a pending reboot
  ansible.builtin.import_tasks: judge.yml
  vars:
    _epyc_accepted: [0, 3]

- name: Report a reboot that is left to you
  ansible.builtin.debug:
    msg: A reboot is pending, and epyc_reboot is off.
  when: _epyc_verdict.exit_status == 3 and not epyc_reboot | bool

- name: Reboot if verify asks for a reboot
  ansible.builtin.import_tasks: reboot.yml
  when: _epyc_verdict.exit_status == 3

- name: Check the host after the reboot
  when: _epyc_boot is changed and not ansible_check_mode
  block:
    - name: Verify after the reboot
      ansible.builtin.include_tasks: wait_and_verify.yml

    - name: Require a clean result, since the host gets no second reboot
      ansible.builtin.import_tasks: judge.yml
      vars:
        _epyc_accepted: [0]
