---
- name: Enact the workloads
  ansible.builtin.command: epyc-tune apply
  register: _epyc_apply
  changed_when: _epyc_apply.stdout != 'Nothing to change.'

- name: Deal with the units that still run as they were placed before
  vars:
    _epyc_note: "note: to finish, run: systemctl restart "
    _epyc_notes: "{{ (_epyc_early_apply.stderr_lines | default([]) + _epyc_apply.stderr_lines) | select('match', _epyc_note) | list }}"
    # The names keep their shell quotes, which the command module reads.
    _epyc_units: "{{ (_epyc_notes | join(' ') | replace(_epyc_note, '')).split() | unique | join(' ') }}"
  when: _epyc_notes | length > 0
  block:
    - name: Restart the units # noqa: command-instead-of-module
      ansible.builtin.command:
        cmd: systemctl restart -- {{ _epyc_units }}
      changed_when: true
      when: epyc_restart_workloads | bool

    - name: Name the units that are left to you
      ansible.builtin.debug:
        msg: "epyc_restart_workloads is off. To finish, run: systemctl restart {{ _epyc_units }}"
      when: not epyc_restart_workloads | bool

- name: Verify the workloads
  ansible.builtin.import_tasks: wait_and_verify.yml
