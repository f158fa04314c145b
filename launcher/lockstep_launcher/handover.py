"""Writes the settings in force as the message that router and shards are started with."""

from typing import Any

from lockstep_launcher import settings as s
from lockstep_launcher.models import Model
from lockstep_launcher.plan import Plan
from lockstep_launcher.sources import Choices
from lockstep_proto import settings_pb2
from lockstep_proto.settings_pb2 import Limit, Limits, SettingInForce, Settings


def to_message(choices: Choices, plan: Plan, model: Model, draft: Model | None) -> Settings:
    by_field = {setting.env.lower(): setting for setting in s.ALL}
    limits = {
        name: _limit(choices, by_field[name], plan.context)
        for name in Limits.DESCRIPTOR.fields_by_name
    }
    return Settings(
        model=_model(model),
        draft_model=_model(draft) if draft else None,
        dtype=choices[s.DTYPE],
        num_shard=len(plan.placement.cores),
        limits=Limits(**limits),
        capacity=plan.capacity,
        prefix_caching=choices[s.PREFIX_CACHING],
        speculate=choices[s.SPECULATE] or 0,
        allow_untrained_model=choices[s.ALLOW_UNTRAINED_MODEL],
        cpu_kernels=choices[s.CPU_KERNELS],
        transport=choices[s.TRANSPORT],
        target_step_seconds=choices[s.TARGET_STEP_TIME],
        audit_interval_seconds=choices[s.AUDIT_INTERVAL],
        recovery_timeout_seconds=choices[s.RECOVERY_TIMEOUT],
        keep_alive_seconds=choices[s.KEEP_ALIVE_INTERVAL],
        graceful_termination_seconds=choices[s.GRACEFUL_TERMINATION_TIMEOUT],
        hostname=choices[s.HOSTNAME],
        port=choices[s.PORT],
        grpc_port=choices[s.GRPC_PORT],
        log_level=choices[s.LOG_LEVEL].upper(),
        in_force=[
            SettingInForce(name=each.name, value=s.show(choices[each]), origin=choices.origin(each))
            for each in s.ALL
        ],
    )


def _model(model: Model) -> settings_pb2.Model:
    return settings_pb2.Model(
        id=model.id, sha=model.sha, path=str(model.folder), vocab_size=model.config.vocab_size
    )


def _limit(choices: Choices, setting: s.Setting[Any], context: int) -> Limit:
    remedy = _remedy(choices, setting, context)
    return Limit(value=choices[setting], origin=choices.origin(setting), remedy=remedy)


def _remedy(choices: Choices, setting: s.Setting[Any], context: int) -> str:
    """Names the settings that really hold this limit down."""
    total = choices[s.MAX_TOTAL_TOKENS] or context
    holders, ceiling = [setting], ""
    if setting is s.MAX_INPUT_TOKENS and choices[setting] == total - 1:
        holders.append(s.MAX_TOTAL_TOKENS)
    if s.MAX_TOTAL_TOKENS in holders:
        if total == context:
            return "Only a model with a longer context can raise it."
        # A length that the user did not set follows the next one by itself.
        holders = [length for length in holders if length not in choices.computed]
        ceiling = f", up to the model's context of {context}"
        if total == choices[s.MAX_BATCH_TOTAL_TOKENS]:
            holders.append(s.MAX_BATCH_TOTAL_TOKENS)
            ceiling += ", and with the memory for it"
    names = " and ".join(f"{holder.flag} (or {holder.env})" for holder in holders)
    return f"To raise it, start the server with a higher {names}{ceiling}."
