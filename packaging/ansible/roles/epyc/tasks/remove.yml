---
- name: Remove the profile and the packages
  when: _epyc_command.stat.exists
  block:
    - name: Read the running kernel's arguments, and our record of the arguments that we installed
      ansible.builtin.slurp:
        src: "{{ item }}"
      loop: [/proc/cmdline, /proc/sys/kernel/random/boot_id, /var/lib/tuned-epyc/boot.json]
      register: _epyc_read
      # A host on which no profile of ours was ever active has no record.
      failed_when: false

    - name: Report the removal that check mode leaves out
      ansible.builtin.debug:
        msg: Would turn our profile off, and remove tuned-profiles-epyc.
      changed_when: true
      when: ansible_check_mode

    # Removing the package also resets, but ignores a failure, and leaves no epyc-tune to try again with.
    - name: Turn our profile off
      ansible.builtin.command: epyc-tune reset
      changed_when: true

    - name: Remove the package, and the sampler with it
      ansible.builtin.command:
        argv: "{{ _epyc_manager.command + ['remove', 'tuned-profiles-epyc'] }}"
      environment: "{{ _epyc_manager_environment }}"
      changed_when: true

- name: Delete the child profiles
  ansible.builtin.import_tasks: prune.yml

- name: Delete the copies of the package files
  ansible.builtin.file:
    path: "{{ _epyc_cache }}"
    state: absent

- name: Reboot if the running kernel has arguments of ours
  ansible.builtin.import_tasks: reboot.yml
  vars:
    _epyc_texts: "{{ _epyc_read.results | selectattr('content', 'defined') | map(attribute='content') | map('b64decode') | list }}"
    _epyc_record: "{{ _epyc_texts[2] | from_json }}"
  when:
    - _epyc_command.stat.exists and _epyc_texts | length == 3
    # If our arguments were removed in an earlier boot, matching arguments belong to another profile.
    - _epyc_record.withdrawn_in in ['', _epyc_texts[1] | trim]
    - (_epyc_record.arguments + _epyc_record.earlier) | intersect(_epyc_texts[0].split()) | length > 0
