---
- name: Find the role's child profiles
  ansible.builtin.find:
    paths: /etc/tuned
    patterns: "{{ _epyc_child_prefix }}{{ '[0-9a-f]' * 8 }}"
    file_type: directory
    recurse: true
  register: _epyc_children

- name: Delete the child profiles that are not in use
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop: "{{ _epyc_children.files | map(attribute='path') | list }}"
  when: epyc_state == 'absent' or item | basename != _epyc_name
