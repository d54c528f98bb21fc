---
- name: Require a folder for the reports
  ansible.builtin.fail:
    msg: epyc_report_folder is not set. Name a folder on the control node, as in -e epyc_report_folder=reports.
  when: not epyc_report_folder

- name: Look for an earlier report, once, since the fetch changes the answer
  ansible.builtin.set_fact:
    _epyc_has_report: "{{ _epyc_report_file is exists }}"

# An earlier report may be somebody's "before", and a second run then gathers only from the hosts that failed.
- name: Keep a report that is there already
  ansible.builtin.debug:
    msg: "{{ _epyc_report_file }} exists, and is kept. For a new report, delete it or name another folder."
  when: _epyc_has_report

- name: Make the report and fetch it
  when: not _epyc_has_report and not ansible_check_mode
  block:
    - name: Make a temporary folder
      ansible.builtin.tempfile:
        state: directory
      register: _epyc_report_place
      changed_when: false

    - name: Run epyc-tune report
      ansible.builtin.command:
        argv: "{{ ['epyc-tune', 'report', _epyc_report_place.path ~ '/report.tar.gz'] + (['--measure'] if epyc_measure | bool else []) }}"
      changed_when: false

    - name: Fetch the report
      ansible.builtin.fetch:
        src: "{{ _epyc_report_place.path }}/report.tar.gz"
        dest: "{{ _epyc_report_file }}"
        flat: true

  always:
    - name: Remove the temporary folder
      ansible.builtin.file:
        path: "{{ _epyc_report_place.path }}"
        state: absent
      changed_when: false
      when: _epyc_report_place.path is defined
