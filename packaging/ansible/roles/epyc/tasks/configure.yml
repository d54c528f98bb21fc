---
# Plan before writing the file, because refused settings would leave the next boot untuned. Check mode plans too.
- name: Plan the host with the new settings
  ansible.builtin.command:
    argv: [epyc-tune, plan, --profile, "{{ epyc_profile }}", --config, /dev/stdin, --format, json]
    stdin: "{{ lookup('ansible.builtin.template', 'settings.j2') }}"
  register: _epyc_planning
  check_mode: false
  changed_when: false
  failed_when: false

- name: Stop at settings that the host refuses
  ansible.builtin.fail:
    msg: "{{ _epyc_planning.stderr | default(_epyc_planning.msg, true) | regex_replace('/dev/stdin(, line [0-9]+)?', 'epyc_settings') }}"
  when: _epyc_planning.rc != 0

- name: Show the plan
  ansible.builtin.debug:
    msg: "{{ _epyc_planning.stdout | from_json | dict2items | selectattr('key', 'in', _epyc_shown) | items2dict }}"
  vars:
    _epyc_shown: [housekeeping, isolated, warnings]

- name: Write the settings
  ansible.builtin.template:
    src: settings.j2
    dest: /etc/tuned/{{ (_epyc_planning.stdout | from_json).profile }}-variables.conf
    mode: "0644"
  register: _epyc_settings_file

- name: Write the waivers
  ansible.builtin.template:
    src: waivers.j2
    dest: /etc/tuned/epyc-waivers.conf
    mode: "0644"
  register: _epyc_waivers_file
