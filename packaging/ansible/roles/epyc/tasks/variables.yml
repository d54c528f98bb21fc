---
# epyc-tune checks the rest on the host. These are the mistakes that it cannot see, or would see too late.
- name: Refuse a setting that would be cut short
  ansible.builtin.fail:
    msg: "epyc_settings: {{ item.key }}: write a plain name, and a value with no '#', which would start a comment."
  loop: "{{ epyc_settings | dict2items }}"
  when: item.key | string is not match('[\w-]+\Z') or '#' in item.value | string

- name: Refuse a setting that YAML has turned into a number
  ansible.builtin.fail:
    msg: >-
      epyc_settings: {{ item.key }} was read as {{ item.value }}. Put it in quotes:
      YAML takes a PCI address such as 0000:41:00.0, or a mask such as 0xff, for a number.
  loop: "{{ epyc_settings | dict2items }}"
  when: >-
    [item.value] | flatten | select('float') | list | length > 0
    or (item.value is integer and item.key | lower is match('housekeeping|isolated.cores'))

- name: Refuse a workload whose name or keys would be misread
  ansible.builtin.fail:
    msg: "epyc_workloads: {{ item.key }}: write a plain name, quoted if it is a number, and under it a mapping with plain keys."
  loop: "{{ epyc_workloads | default({}, true) | dict2items }}"
  when: >-
    item.key is not string or (item.value is not mapping and item.value is not none)
    or ([item.key] + (item.value or {}) | list) | map('string') | reject('match', '[\w.-]+\Z') | list | length > 0

- name: Refuse a workload's value that would be cut short or misread
  ansible.builtin.fail:
    msg: >-
      epyc_workloads: {{ item.key }}: write each value as one line or a list, with no '#' or ';', which would start a comment.
      Put a PCI address in quotes: YAML takes 0000:41:00.0 for a number.
  loop: "{{ epyc_workloads | default({}, true) | dict2items }}"
  vars:
    _epyc_values: "{{ (item.value or {}).values() | list | flatten }}"
  when: >-
    _epyc_values | join(' ') is search('[#;\x00]|[^\S ]')
    or _epyc_values | select('float') | list | length > 0
    or _epyc_values | select('mapping') | list | length > 0

- name: Refuse a waiver that would stop epyc-verify
  ansible.builtin.fail:
    msg: "epyc_waivers: {{ item }} is not a check that can be waived. `epyc-verify -v` shows the ids. No profile.* check can be waived."
  loop: "{{ epyc_waivers | list }}"
  when: item | string | lower is not match('(?!profile[.])[a-z]+[.][^\s=]+\Z')
