"""The TuneD plugin [epyc]: publishes the plan and installs its boot arguments. epyc-tune.service does the rest."""

from typing import Any, Dict, Iterable

import tuned.logs

# Import the module and not its class, because TuneD takes the first subclass of Plugin that it finds in this file.
from tuned.plugins import base
from tuned.units import manager

# A daemon that refused our profile before an upgrade still holds that release's library. Each hook is imported by name
# so that, if one is missing there, TuneD skips this plugin. A failure in a later call would end its tuning thread.
from tuned_epyc.bridge.hooks import activate, deactivate, finish_rollback, hand_over, read_originals, verify

log = tuned.logs.get()

_FULL_ROLLBACK = 2
_create_instances = manager.Manager.create


def _tell(warnings: Iterable[str]) -> None:
    """tuned-adm shows only this level of the log on the terminal."""
    for warning in warnings:
        log.console(warning)


def _hand_over_and_create(self: Any, units: Dict[str, Any]) -> Any:
    """TuneD rolls a profile back before it loads the next, so our rollback cannot tell leaving from a switch between
    profiles of ours, or from a switch that TuneD will refuse. No plugin of ours runs after that. So this wraps the
    daemon's first step with a profile that has loaded, which comes before any plugin reads an original value."""
    if not any(unit.type == "epyc" and unit.enabled for unit in units.values()):
        _tell(hand_over())
    return _create_instances(self, units)


manager.Manager.create = _hand_over_and_create


class EpycPlugin(base.Plugin):
    """Hands the plan of an epyc profile to epyc-tune.service. The profiles set its one option, `plan`."""

    @classmethod
    def _get_config_options(cls) -> Dict[str, Any]:
        return {"plan": None}

    def _instance_init(self, instance: Any) -> None:
        """Runs before any plugin applies anything, and must not raise."""
        instance._has_static_tuning = True
        instance._has_dynamic_tuning = False
        instance.originals = read_originals()
        instance.rolled_back = False

    def _instance_apply_static(self, instance: Any) -> None:
        expand = self._variables.expand
        try:
            _tell(activate(expand(instance.options["plan"]), expand, instance.originals))
        except Exception as error:
            # TuneD would only log the exception, and tuned-adm would report success.
            log.console(f"The profile is not fully applied: {error}. Run epyc-verify.")

    def _instance_verify_static(self, instance: Any, ignore_missing: bool, devices: Any = None) -> bool:
        """TuneD 2.10 passes no devices."""
        faults = verify()
        for line in faults:
            log.error(line)
        return not faults

    def _instance_unapply_static(self, instance: Any, rollback: Any = False) -> None:
        """`rollback` is a bool up to TuneD 2.20, and a level in later versions. At shutdown it is not a full rollback,
        and the tuning stays."""
        instance.rolled_back = rollback is True or rollback == _FULL_ROLLBACK
        if instance.rolled_back:
            _tell(deactivate())

    def _instance_cleanup(self, instance: Any) -> None:
        """Runs after every plugin has rolled back."""
        if instance.rolled_back:
            _tell(finish_rollback(instance.originals))
