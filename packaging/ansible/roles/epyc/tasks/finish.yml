---
# Before the reboot, so that one failure keeps the whole batch up.
- name: Judge the host
  ansible.builtin.import_tasks: judge.yml
  vars:
    _epyc_accepted: [0, 3]

- name: Report a reboot that is left to you
  ansible.builtin.debug:
    msg: A reboot is pending, and epyc_reboot is off.
  when: _epyc_verdict.exit_status == 3 and not epyc_reboot | bool

- name: Reboot, as nothing else is missing
  ansible.builtin.import_tasks: reboot.yml
  when: _epyc_verdict.exit_status == 3

- name: See what the reboot brought
  when: _epyc_boot is changed and not ansible_check_mode
  block:
    - name: Verify after the reboot
      ansible.builtin.include_tasks: settle.yml

    - name: Judge the host, which gets no second reboot
      ansible.builtin.import_tasks: judge.yml
      vars:
        _epyc_accepted: [0]
