---
- name: Stop if no package file suits the host
  ansible.builtin.fail:
    msg: This host needs a {{ _epyc_manager.suffix }} file, and epyc_package_files has none.
  when: epyc_package_files | length > 0 and _epyc_files | length == 0

- name: Copy the package files
  ansible.builtin.copy:
    src: "{{ item }}"
    dest: "{{ _epyc_cache }}"
    mode: "0644"
    directory_mode: "0755"
  loop: "{{ _epyc_files }}"
  register: _epyc_copy
  diff: false

- name: Report the installation that check mode leaves out
  ansible.builtin.debug:
    msg: Would install tuned-profiles-epyc, then activate and verify {{ epyc_profile }}.
  changed_when: true
  when: ansible_check_mode and (_epyc_copy is changed or not _epyc_command.stat.exists)

- name: Refresh apt's lists # noqa: command-instead-of-module
  ansible.builtin.command: apt-get update
  changed_when: false
  # An unreachable apt source must not stop an install from the other sources.
  failed_when: false
  when: _epyc_manager_name == 'apt' and (_epyc_copy is changed or not _epyc_command.stat.exists)

- name: Run the package manager
  ansible.builtin.command:
    argv: "{{ _epyc_manager.command + _epyc_manager.install + (_epyc_copies or ['tuned-profiles-epyc']) }}"
  vars:
    _epyc_copies: "{{ _epyc_files | map('basename') | map('regex_replace', '^', _epyc_cache) | list }}"
  environment: "{{ _epyc_manager_environment }}"
  register: _epyc_install
  changed_when: _epyc_manager.idle not in _epyc_install.stdout
  when: _epyc_files | length > 0 or not _epyc_command.stat.exists
