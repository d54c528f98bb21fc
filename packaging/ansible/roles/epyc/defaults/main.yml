---
# meta/argument_specs.yml describes these.
epyc_state: present
epyc_profile: epyc-lowlatency
epyc_settings: {}
epyc_workloads: null
epyc_restart_workloads: false
epyc_child_profile: ""
epyc_waivers: {}
epyc_package_files: []
epyc_reboot: true
epyc_reboot_timeout: 1800
epyc_metrics: false
epyc_strict: false
epyc_report_folder: ""
epyc_measure: false
