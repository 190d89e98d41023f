"""The checks of `anvil doctor` that use the network. Tiers are checked with the gateway's probe."""

from collections.abc import Iterator

from twisted.internet.defer import Deferred, gatherResults

from anvil.clocks import Reactor
from anvil.config.addresses import parse_host_and_port
from anvil.config.capabilities import get_engine_profile
from anvil.config.secrets import read_secret
from anvil.config.sections.root import Config
from anvil.config.sections.router import MemberConfig, TierConfig
from anvil.engines.metadata import EngineMetadata, ProbeError, ProbeFailure, validate_limits
from anvil.engines.probe import EngineProbe
from anvil.gateway.tiers.live_tier import build_auth_headers, build_version_header
from anvil.provisioning.doctor.machine import (
    SHARED_POOL_REMEDY,
    SHARED_POOL_WARNING,
    DoctorFinding,
    FindingLevel,
    is_address_in_use,
)
from anvil.provisioning.sizing import AGENT_CONTEXT
from anvil.service_client.client import ServiceClient, ServiceClientError, get_local_url
from anvil.wire.fetch import HttpFetcher

PORT_CHECK_TIMEOUT_S = 3
MODEL_NAME_REMEDY = "Set the tier's model to a name in the engine's /v1/models."


async def check_ports(reactor: Reactor, config: Config) -> list[DoctorFinding]:
    """Check that each listen address of the form HOST:PORT is free, or is in use by anvil."""
    listeners = [("server.listen", config.server.listen, "/healthz")]
    if config.serves:
        listeners.append(("serves.listen", config.serves.listen, "/health"))
    return [
        await _check_port(reactor, config, *listener)
        for listener in listeners
        if parse_host_and_port(listener[1])
    ]


async def _check_port(
    reactor: Reactor, config: Config, config_key: str, listen: str, health_path: str
) -> DoctorFinding:
    try:
        if not is_address_in_use(listen):
            return DoctorFinding("ok", config_key, f"{listen} is free")
        service_client = ServiceClient(reactor, get_local_url(listen, config.path.parent), None)
        await service_client.request_json("GET", health_path, None, PORT_CHECK_TIMEOUT_S)
    except OSError as error:
        message = f"{listen} cannot be used: {error.strerror}"
        return DoctorFinding("fail", config_key, message, f"Change {config_key}.")
    except ServiceClientError:
        message = f"another program is using {listen}"
        return DoctorFinding("fail", config_key, message, f"Stop it, or change {config_key}.")
    return DoctorFinding("ok", config_key, f"{listen} is in use, and answers as anvil does")


async def check_tiers(reactor: Reactor, config: Config) -> list[DoctorFinding]:
    checks = [
        Deferred.fromCoroutine(_check_member(reactor, config, tier, member))
        for tier in config.router.tiers
        for member in tier.members
    ]
    return [finding for findings in await gatherResults(checks) for finding in findings]


async def _check_member(
    reactor: Reactor, config: Config, tier: TierConfig, member: MemberConfig
) -> list[DoctorFinding]:
    subject = f"tier {tier.id}/{member.id}" if tier.replicas else f"tier {tier.id}"
    headers = build_auth_headers(tier, read_secret(tier.auth_env))
    if tier.privacy == "cloud" and tier.auth_env and not headers:
        return [DoctorFinding("fail", subject, "has no key", f"Set {tier.auth_env}.")]
    headers |= build_version_header(tier)
    probe = EngineProbe(
        HttpFetcher(reactor, tier.ca_file), config.router, tier, member.root_url, headers
    )
    is_recipe = bool(config.serves and member.root_url.startswith(f"{config.serves.url}/"))
    try:
        await probe.check_health()
        engine_metadata = await probe.fetch_metadata(should_match_model=_is_checked_by_name(tier))
        if tier.metadata_source == "upstream":
            validate_limits(engine_metadata, tier.max_output_tokens)
    except ProbeError as error:
        return [_describe_probe_error(subject, tier, error, is_recipe)]
    return list(_check_engine_metadata(subject, tier, engine_metadata, is_recipe))


def _is_checked_by_name(tier: TierConfig) -> bool:
    return tier.model_identity or bool(tier.replicas)


def _describe_probe_error(
    subject: str, tier: TierConfig, error: ProbeError, is_recipe: bool
) -> DoctorFinding:
    if is_recipe and error.failure.is_transport_failure:
        return DoctorFinding("warn", subject, "the multiplexer is not running", "Run `anvil up`.")
    # A tier that sets `model` works without /v1/models, which a provider may not implement.
    is_listing_optional = tier.model is not None and not _is_checked_by_name(tier)
    is_listing_error = not error.is_health_check and (
        error.failure in (ProbeFailure.MODEL_NOT_LISTED, ProbeFailure.OVERSIZED)
        or error.http_status == 404
    )
    level: FindingLevel = "warn" if is_listing_optional and is_listing_error else "fail"
    return DoctorFinding(level, subject, str(error), _get_probe_remedy(error))


def _get_probe_remedy(error: ProbeError) -> str:
    match error:
        case ProbeError(failure=ProbeFailure.TIMEOUT):
            return "Check base_url, or raise router.availability_probe_timeout."
        case ProbeError(failure=ProbeFailure.CONNECTION):
            return "Start its engine, or correct base_url."
        case ProbeError(http_status=401 | 403):
            return "Set the variable that the tier's auth_env names to the engine's key."
        case ProbeError(http_status=503):
            return "Wait for the engine to load its model, then try again."
        case ProbeError(is_health_check=True):
            return "Correct health_path, or remove it."
        case ProbeError(failure=ProbeFailure.MODEL_NOT_LISTED | ProbeFailure.MODEL_CONFLICT):
            return MODEL_NAME_REMEDY
        case ProbeError(failure=ProbeFailure.UNUSABLE_METADATA):
            return 'Remove metadata_source = "upstream", and set model and context_limit.'
        case _:
            return "Check that base_url is the engine's OpenAI-compatible address."


def _check_engine_metadata(
    subject: str, tier: TierConfig, engine_metadata: EngineMetadata, is_recipe: bool
) -> Iterator[DoctorFinding]:
    model, engine_context = engine_metadata.model, engine_metadata.context_limit
    context = min(filter(None, (engine_context, tier.context_limit)))
    yield DoctorFinding("ok", subject, f"serves {model}, with a context of {context}")
    if tier.model not in (None, model, model.removesuffix(":latest")):
        message = f"is configured for {tier.model}, but its engine lists {model}"
        yield DoctorFinding("warn", subject, message, MODEL_NAME_REMEDY)
    if engine_metadata.is_forwarded and tier.privacy == "local":
        message = "Ollama forwards this model to another host"
        yield DoctorFinding("fail", subject, message, 'Give the tier privacy = "cloud".')
    if engine_context and tier.context_limit and engine_context != tier.context_limit:
        message = f"context_limit is {tier.context_limit}, but its engine serves {engine_context}"
        yield DoctorFinding("warn", subject, message, f"Set context_limit = {engine_context}.")
    elif context < AGENT_CONTEXT:
        message = f"a context of {context} is small for a coding harness"
        remedy = f"Give the engine {AGENT_CONTEXT} tokens or more for each request."
        yield DoctorFinding("warn", subject, message, remedy)
    # /props does not report whether the KV cache pool is shared, so infer that from the slot count
    # of the default configuration, which shares it.
    default_slot_count = get_engine_profile(engine_metadata.engine).shared_pool_slots
    has_default_slots = default_slot_count and engine_metadata.slot_count == default_slot_count
    if has_default_slots and not is_recipe and tier.max_concurrency != 1:
        message = f"if llama-server was started without -np, {SHARED_POOL_WARNING}"
        yield DoctorFinding("warn", subject, message, SHARED_POOL_REMEDY)
