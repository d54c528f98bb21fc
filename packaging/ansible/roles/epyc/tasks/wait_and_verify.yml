---
# systemd can report TuneD as started before the plan is published, and epyc-tune.service may run for longer than
# epyc-verify waits for it.
- name: Wait for TuneD and our units
  ansible.builtin.shell: |
    for second in $(seq 600); do
      if [ -e /run/tuned-epyc/plan.json ] || [ -e /run/tuned-epyc/refused ] || [ "$second" -gt 120 ]; then
        case $(systemctl list-jobs) in *epyc-*.service*) ;; *) break ;; esac
      fi
      sleep 1
    done
  changed_when: false

- name: Verify the host again
  ansible.builtin.import_tasks: verify.yml
