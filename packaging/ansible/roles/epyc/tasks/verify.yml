---
- name: Run epyc-verify
  ansible.builtin.command: epyc-verify --format json {{ _epyc_verify_options | default('') }}
  register: _epyc_verify
  check_mode: false
  changed_when: false
  failed_when: _epyc_verify.rc not in [0, 1, 3] or not _epyc_verify.stdout
