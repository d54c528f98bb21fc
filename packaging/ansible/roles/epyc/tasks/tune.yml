---
- name: Write the settings and waivers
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

- name: Activate the profile
  ansible.builtin.include_tasks: activate.yml
  when: _epyc_stale and not ansible_check_mode

- name: Report the activation that check mode leaves out
  ansible.builtin.debug:
    msg: Would activate {{ _epyc_name }}, verify it, and reboot if that is needed and allowed.
  changed_when: true
  when: ansible_check_mode and (_epyc_stale or _epyc_settings_file is changed)

- name: Act on verify's result, unless check mode skipped a change that would alter it # noqa: no-handler
  ansible.builtin.include_tasks: finish.yml
  when: >-
    not ansible_check_mode
    or not (_epyc_stale or _epyc_settings_file is changed or _epyc_waivers_file is changed or _epyc_tuned is changed)

- name: Turn the metrics timer on or off
  ansible.builtin.systemd:
    name: epyc-metrics.timer
    state: "{{ 'started' if epyc_metrics | bool else 'stopped' }}"
    enabled: "{{ epyc_metrics | bool }}"
