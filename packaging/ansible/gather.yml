---
- name: Gather a report of each EPYC host, and change nothing there
  hosts: "{{ epyc_hosts | default('epyc') }}"
  become: true
  gather_facts: false
  tasks:
    - name: Gather the report
      ansible.builtin.import_role:
        name: epyc
        tasks_from: gather
