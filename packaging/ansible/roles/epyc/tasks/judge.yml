---
- name: Stop the rollout if verify fails
  ansible.builtin.fail:
    msg: |-
      epyc-verify exited {{ _epyc_verdict.exit_status }}.
      {% for check in _epyc_verdict.checks if check.status == _epyc_verdict.result and not check.waiver %}
      {{ check.id }} ({{ check.status }}): expected {{ check.expected }}; found {{ check.actual }}. {{ check.fix }}
      {% endfor %}
  when: _epyc_verdict.exit_status not in _epyc_accepted
