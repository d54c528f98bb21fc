---
- name: Check the variables
  ansible.builtin.include_tasks: variables.yml
  when: epyc_state == 'present'

- name: Find the package manager
  ansible.builtin.setup:
    gather_subset: ["!all", "!min", pkg_mgr]
  when: ansible_facts.pkg_mgr is not defined

- name: Refuse a host that we have no package for
  ansible.builtin.fail:
    msg: This host uses {{ ansible_facts.pkg_mgr }}. The role needs apt, dnf or zypper.
  when: _epyc_manager_name not in _epyc_managers

- name: See whether the package is installed
  ansible.builtin.stat:
    path: /usr/bin/epyc-tune
    get_checksum: false
    get_mime: false
    get_attributes: false
  register: _epyc_command

- name: Install the packages
  ansible.builtin.include_tasks: install.yml
  when: epyc_state == 'present'

# In check mode a host without the package has no epyc-tune to plan or verify with.
- name: Tune the host
  ansible.builtin.include_tasks: tune.yml
  when: epyc_state == 'present' and (_epyc_command.stat.exists or not ansible_check_mode)

- name: Gather a report
  ansible.builtin.include_tasks: gather.yml
  when: epyc_state == 'present' and epyc_report_folder | length > 0

- name: Untune the host
  ansible.builtin.include_tasks: remove.yml
  when: epyc_state == 'absent'
