---
- name: Write the settings, workloads and waivers
  ansible.builtin.import_tasks: configure.yml

- name: Run TuneD, now and at boot
  ansible.builtin.systemd:
    name: tuned.service
    state: started
    enabled: true
  register: _epyc_tuned

- name: Verify the host as it is
  ansible.builtin.import_tasks: verify.yml

# Drift alone does not activate the profile again, because that would hide a fault that must stop the rollout.
- name: Decide whether TuneD has to load the profile
  ansible.builtin.set_fact:
    _epyc_stale: >-
      {{ _epyc_name not in _epyc_verdict.active_profiles
      or _epyc_failed | selectattr('id', 'in', ['profile.active', 'profile.published', 'plan.settings']) | list | length > 0 }}

# A removed workload's units are named only once, and an activation would name them in the journal, out of our sight.
- name: Enact the workloads before the activation does
  ansible.builtin.command: epyc-tune apply
  register: _epyc_early_apply
  changed_when: true
  # The new workloads may fit only the new plan.
  failed_when: false
  when: _epyc_stale and _epyc_workloads_changed and not ansible_check_mode

- name: Activate the profile
  ansible.builtin.include_tasks: activate.yml
  when: _epyc_stale and not ansible_check_mode

- name: Report the activation that check mode leaves out
  ansible.builtin.debug:
    msg: Would activate {{ _epyc_name }}, verify it, and reboot if that is needed and allowed.
  changed_when: true
  when: ansible_check_mode and (_epyc_stale or _epyc_settings_file is changed)

- name: Put the workloads in place
  ansible.builtin.include_tasks: workloads.yml
  when: _epyc_must_apply and not ansible_check_mode

- name: Report the change of workloads that check mode leaves out
  ansible.builtin.debug:
    msg: Would enact the workloads, and {{ 'restart' if epyc_restart_workloads | bool else 'name' }} the units that need a restart.
  changed_when: true
  when: ansible_check_mode and _epyc_must_apply

- name: Act on verify's result, unless check mode skipped a change that would alter it # noqa: no-handler
  ansible.builtin.include_tasks: finish.yml
  when: >-
    not ansible_check_mode
    or not (_epyc_stale or _epyc_must_apply or _epyc_settings_file is changed or _epyc_waivers_file is changed or _epyc_tuned is changed)

- name: Turn the metrics timer on or off
  ansible.builtin.systemd:
    name: epyc-metrics.timer
    state: "{{ 'started' if epyc_metrics | bool else 'stopped' }}"
    enabled: "{{ epyc_metrics | bool }}"
