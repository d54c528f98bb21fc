---
- name: Tune EPYC hosts, a batch at a time
  hosts: "{{ epyc_hosts | default('epyc') }}"
  become: true
  gather_facts: false
  # The first batch is a single host, so that a mistake affects only that host.
  serial: "{{ epyc_batches | default([1, '10%']) }}"
  any_errors_fatal: true
  roles:
    - epyc
