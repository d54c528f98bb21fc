---
# This comes before the reboot, so that no host of the batch reboots if one host fails.
- name: Require a clean result, a pending reboot, or a restart that is left to you
  ansible.builtin.import_tasks: judge.yml
  vars:
    _epyc_faults: "{{ _epyc_failed | rejectattr('waiver') | map(attribute='id') | list }}"
    _epyc_accepted: "{{ [0, 1, 3] if _epyc_faults == ['workloads.restart'] and not epyc_restart_workloads | bool else [0, 3] }}"

- name: Report a restart that is still left to you
  ansible.builtin.debug:
    msg: "A restart is pending, and epyc_restart_workloads is off: {{ _epyc_restart_checks[0].actual }}. {{ _epyc_restart_checks[0].fix }}"
  when: _epyc_restart_checks | length > 0 and not epyc_restart_workloads | bool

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

# This comes last, since a pending reboot or restart can change what is advised.
- name: Reject a host that has advice
  ansible.builtin.include_tasks: strict.yml
  when: epyc_strict | bool and _epyc_verdict.exit_status == 0
