---
# Plan before writing the files, because refused settings would leave the next boot untuned. Check mode plans too.
# The settings take stdin, so the workloads come on descriptor 3. Without --workloads, the host's own file is planned.
- name: Plan the host with the new settings and workloads
  ansible.builtin.shell:
    cmd: |
      epyc-tune plan --profile {{ epyc_profile | quote }} --config /dev/stdin --format json {{ _epyc_option }} 3<<END
      $NEW_WORKLOADS
      END
    stdin: "{{ lookup('ansible.builtin.template', 'settings.j2') }}"
  environment:
    NEW_WORKLOADS: "{{ lookup('ansible.builtin.template', 'workloads.j2') }}"
  vars:
    _epyc_option: "{{ '' if epyc_workloads is none else '--workloads /dev/fd/3' }}"
  register: _epyc_planning
  check_mode: false
  changed_when: false
  failed_when: false

- name: Stop at settings or workloads that the host refuses
  ansible.builtin.fail:
    msg: >-
      {{ _epyc_planning.stderr | default(_epyc_planning.msg, true)
      | regex_replace('/dev/stdin(, line [0-9]+)?', 'epyc_settings')
      | regex_replace('/dev/fd/3(, line [0-9]+)?', 'epyc_workloads') }}
  when: _epyc_planning.rc != 0

- name: Show the plan
  ansible.builtin.debug:
    msg: "{{ _epyc_planning.stdout | from_json | dict2items | selectattr('key', 'in', _epyc_shown) | items2dict }}"
  vars:
    _epyc_shown: [housekeeping, isolated, workloads, warnings]

- name: Write the settings
  ansible.builtin.template:
    src: settings.j2
    dest: /etc/tuned/{{ (_epyc_planning.stdout | from_json).profile }}-variables.conf
    mode: "0644"
  register: _epyc_settings_file

- name: Write the workloads
  ansible.builtin.template:
    src: workloads.j2
    dest: /etc/tuned/epyc-workloads.conf
    mode: "0644"
  register: _epyc_workloads_file
  when: epyc_workloads is not none and epyc_workloads | length > 0

- name: Delete the workloads
  ansible.builtin.file:
    path: /etc/tuned/epyc-workloads.conf
    state: absent
  register: _epyc_workloads_deletion
  when: epyc_workloads is not none and epyc_workloads | length == 0

- name: Write the waivers
  ansible.builtin.template:
    src: waivers.j2
    dest: /etc/tuned/epyc-waivers.conf
    mode: "0644"
  register: _epyc_waivers_file
