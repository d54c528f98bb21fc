---
argument_specs:
  main:
    short_description: Install, activate and verify a TuneD profile for AMD EPYC, or remove it
    options:
      epyc_state:
        description: Whether to tune the host, or to remove the profile and the packages.
        type: str
        choices: [present, absent]
        default: present
      epyc_profile:
        description: The profile. On RHEL 8, use epyc-eda-base instead of epyc-eda.
        type: str
        choices: [epyc-lowlatency, epyc-hpc, epyc-kvm-host, epyc-eda, epyc-eda-base]
        default: epyc-lowlatency
      epyc_settings:
        description: The whole of the profile's settings file. See epyc-variables.conf(5).
        type: dict
        default: {}
      epyc_workloads:
        description: The whole of the workloads file, as names with their keys. Null leaves the file alone, and {} removes it.
        type: dict
        default: null
      epyc_restart_workloads:
        description: Whether to restart the running units whose workload has changed.
        type: bool
        default: false
      epyc_child_profile:
        description: Sections of a tuned.conf, other than [main], to lay over the profile.
        type: str
        default: ""
      epyc_waivers:
        description: The whole of the waivers file, as check ids with their reasons.
        type: dict
        default: {}
      epyc_package_files:
        description: Packages on the control node to install. With none, the host's repositories are used.
        type: list
        elements: path
        default: []
      epyc_reboot:
        description: Whether to reboot a host that needs a reboot.
        type: bool
        default: true
      epyc_reboot_timeout:
        description: How many seconds a host may take to come back.
        type: int
        default: 1800
      epyc_metrics:
        description: Whether epyc-metrics.timer runs.
        type: bool
        default: false
      epyc_strict:
        description: Whether advice that is not waived stops the rollout too, as with epyc-verify --strict.
        type: bool
        default: false
      epyc_report_folder:
        description: A folder on the control node that gets a report of each host. With none, no report is made.
        type: str
        default: ""
      epyc_measure:
        description: Whether each report includes a measurement, which saturates the host's memory for about a minute.
        type: bool
        default: false
