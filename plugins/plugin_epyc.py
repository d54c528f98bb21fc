"""The TuneD plugin [epyc]: publishes the plan and installs its boot arguments. epyc-tune.service does the rest."""

from typing import Any, Dict

import tuned.logs

# Import the module and not its class, because TuneD takes the first subclass of Plugin that it finds in this file.
from tuned.plugins import base
from tuned.units import manager

log = tuned.logs.get()

try:
    from tuned_epyc.bridge import hooks

    # Naming the newest hook here makes older modules fail now, and not later in TuneD's tuning thread.
    from tuned_epyc.bridge.hooks import hand_over, profile_being_replaced
except ImportError:
    # A daemon that refused our profile before an upgrade still holds the old modules. TuneD would only log the error.
    log.console("The profile is not fully applied: TuneD has an older epyc plugin. Run `systemctl restart tuned`.")
    raise

_FULL_ROLLBACK = 2
_create_instances = manager.Manager.create


def _hand_over_and_create(self: Any, units: Dict[str, Any]) -> Any:
    """TuneD rolls a profile back before it loads the next, so our rollback cannot tell leaving from a switch between
    profiles of ours, or from a switch that TuneD will refuse. No plugin of ours runs after that. So this wraps the
    daemon's first step with a profile that has loaded, which comes before any plugin reads an original value."""
    if not any(unit.type == "epyc" and unit.enabled for unit in units.values()):
        for message in hand_over():
            log.console(message)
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
        instance.dirty_limits = hooks.dirty_limits()
        instance.replaced = profile_being_replaced()
        instance.rolled_back = False

    def _instance_apply_static(self, instance: Any) -> None:
        try:
            messages = hooks.activate(self._variables.expand(instance.options["plan"]), self._variables.expand)
            messages += hooks.remember(instance.replaced)
        except Exception as error:
            # TuneD would only log the exception, and tuned-adm would report success.
            messages = [f"The profile is not fully applied: {error}. Run epyc-verify."]
        for message in messages:
            log.console(message)

    def _instance_verify_static(self, instance: Any, ignore_missing: bool, devices: Any = None) -> bool:
        """TuneD 2.10 passes no devices."""
        faults = hooks.verify()
        for line in faults:
            log.error(line)
        return not faults

    def _instance_unapply_static(self, instance: Any, rollback: Any = False) -> None:
        """`rollback` is a bool up to TuneD 2.20, and a level in later versions. At shutdown it is not a full rollback,
        and the tuning stays."""
        instance.rolled_back = rollback is True or rollback == _FULL_ROLLBACK
        for message in hooks.deactivate() if instance.rolled_back else []:
            log.console(message)

    def _instance_cleanup(self, instance: Any) -> None:
        """Runs after every plugin has rolled back."""
        if instance.rolled_back:
            for message in hooks.restore_dirty_limits(instance.dirty_limits):
                log.console(message)
            # Without D-Bus, a profile is chosen by writing its name and restarting. The new daemon never loads us.
            for message in hand_over() if hooks.names_other_profile() else []:
                log.console(message)
