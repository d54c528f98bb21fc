---
# The role's internal values. The variables for users are in defaults/main.yml.

# We run commands instead of Ansible's modules: the zypper module is not built in, and the apt module cannot upgrade
# two .deb files that need each other. `idle` is what the command prints when it changes nothing.
_epyc_managers:
  apt:
    suffix: .deb
    command: [apt-get, -y, -o, DPkg::Lock::Timeout=600, -o, Dpkg::Options::=--force-confold]
    install: [install, --allow-downgrades]
    idle: 0 upgraded, 0 newly installed, 0 to remove
  dnf:
    suffix: .rpm
    command: [dnf, -y, --setopt=clean_requirements_on_remove=False]
    install: [install]
    idle: Nothing to do
  zypper:
    suffix: .rpm
    command: [zypper, --non-interactive]
    install: [install, --oldpackage, --allow-unsigned-rpm]
    idle: Nothing to do
_epyc_manager_name: "{{ ansible_facts.pkg_mgr | replace('dnf5', 'dnf') }}"
_epyc_manager: "{{ _epyc_managers[_epyc_manager_name] }}"
_epyc_manager_environment: {LC_ALL: C, DEBIAN_FRONTEND: noninteractive}
_epyc_cache: /var/cache/tuned-profiles-epyc/
_epyc_files: "{{ epyc_package_files | select('search', (_epyc_manager.suffix | regex_escape) ~ '$') | list }}"

# A child profile's name has a hash of its text. An edit thus makes a new profile, and if TuneD refuses the new
# profile, the old profile stays active.
_epyc_child_prefix: epyc-ansible-
_epyc_child_name: "{{ _epyc_child_prefix }}{{ ((epyc_profile ~ epyc_child_profile) | hash('sha256'))[:8] }}"
_epyc_name: "{{ _epyc_child_name if epyc_child_profile else epyc_profile }}"

# Ansible evaluates these on each use, so they always reflect the latest run of verify.yml.
_epyc_verdict: "{{ _epyc_verify.stdout | from_json }}"
_epyc_failed: "{{ _epyc_verdict.checks | selectattr('status', '==', 'failed') | list }}"
_epyc_restart_checks: >-
  {{ _epyc_verdict.checks | selectattr('id', '==', 'workloads.restart') | selectattr('status', 'in', ['failed', 'pending']) | list }}

# `epyc-tune apply` also repairs drift, which must stop the rollout. So the role runs it only for a change of workloads.
_epyc_workloads_changed: "{{ _epyc_workloads_file is changed or _epyc_workloads_deletion is changed }}"
_epyc_must_apply: "{{ _epyc_workloads_changed or (epyc_restart_workloads | bool and _epyc_restart_checks | length > 0) }}"

# Ansible would take a relative folder from the playbook's place, and users expect it in their own.
_epyc_report_file: "{{ epyc_report_folder | expanduser | realpath }}/{{ inventory_hostname }}.tar.gz"
