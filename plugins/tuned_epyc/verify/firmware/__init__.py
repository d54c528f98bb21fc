"""Advice on settings that only the firmware can change. These checks write nothing, and interrupt no other CPU."""

from typing import List

from tuned_epyc.host.system import Host
from tuned_epyc.message import safe, why
from tuned_epyc.planning.plan import Plan
from tuned_epyc.verify.check import ADVICE, PASSED, Check, unavailable
from tuned_epyc.verify.firmware import advice, seen
from tuned_epyc.verify.firmware.rule import Rule, Unseen


def checks(host: Host, plan: Plan) -> List[Check]:
    rules = advice.rules(host, plan)
    reason = safe(seen.why_unseen(host, plan.topology))
    return [unavailable(rule.id, rule.expected, reason) if reason else _judge(rule) for rule in rules]


def _judge(rule: Rule) -> Check:
    try:
        found = rule.look()
    except Unseen as error:
        return unavailable(rule.id, rule.expected, why(error))
    if found.good:
        return Check(rule.id, PASSED, rule.expected, found.actual, details=found.details)
    return Check(rule.id, ADVICE, rule.expected, found.actual, rule.fix, found.details, stays_advice=rule.is_by_hand)
