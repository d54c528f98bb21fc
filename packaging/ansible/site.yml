---
- name: Tune EPYC hosts, a batch at a time
  hosts: "{{ epyc_hosts | default('epyc') }}"
  become: true
  gather_facts: false
  # One host first, so that a mistake costs no more than that.
  serial: "{{ epyc_batches | default([1, '10%']) }}"
  any_errors_fatal: true
  roles:
    - epyc
