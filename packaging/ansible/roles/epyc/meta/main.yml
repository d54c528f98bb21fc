---
galaxy_info:
  role_name: epyc
  namespace: tuned_profiles_epyc
  author: tuned-profiles-epyc maintainers
  description: Install, activate and verify the TuneD profiles for AMD EPYC
  license: GPL-2.0-or-later
  min_ansible_version: "2.14"
  platforms:
    - name: Debian
      versions: [all]
dependencies: []
