---
- name: Verify strictly
  ansible.builtin.import_tasks: verify.yml
  vars:
    _epyc_verify_options: --strict

- name: Require a clean strict result
  ansible.builtin.import_tasks: judge.yml
  vars:
    _epyc_accepted: [0]
