---
- name: Write the child profile
  when: epyc_child_profile | length > 0
  vars:
    _epyc_child_folder: /etc/tuned/{{ '' if _epyc_old_layout.stat.exists else 'profiles/' }}{{ _epyc_child_name }}
  block:
    - name: See where this TuneD keeps its profiles
      ansible.builtin.stat:
        path: /usr/lib/tuned/balanced
      register: _epyc_old_layout

    - name: Make the child's folder
      ansible.builtin.file:
        path: "{{ _epyc_child_folder }}"
        state: directory
        mode: "0755"

    - name: Write the child's tuned.conf
      ansible.builtin.template:
        src: child.j2
        dest: "{{ _epyc_child_folder }}/tuned.conf"
        mode: "0644"

- name: Have TuneD load the profile
  ansible.builtin.command:
    argv: [tuned-adm, profile, "{{ _epyc_name }}"]
  changed_when: true

- name: Delete the child profiles that the new profile replaces
  ansible.builtin.import_tasks: prune.yml

- name: Verify the new profile
  ansible.builtin.import_tasks: wait_and_verify.yml
