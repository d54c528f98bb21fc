---
# TuneD can count as started before it has published the plan, and the unit may work for longer than verify waits.
- name: Wait for TuneD and epyc-tune.service
  ansible.builtin.shell: |
    for second in $(seq 600); do
      if [ -e /run/tuned-epyc/plan.json ] || [ -e /run/tuned-epyc/refused ] || [ "$second" -gt 120 ]; then
        case $(systemctl list-jobs) in *epyc-tune.service*) ;; *) break ;; esac
      fi
      sleep 1
    done
  changed_when: false

- name: Verify the host again
  ansible.builtin.import_tasks: verify.yml
