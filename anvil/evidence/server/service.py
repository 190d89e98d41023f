"""The gateway's evidence and promotion service. It owns the state, and the CLI is its client."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from anvil.clocks import Reactor, WallClock
from anvil.config.loader import load_config
from anvil.config.sections.root import Config
from anvil.dialects.json_depth import check_depth
from anvil.errors.api import ApiError, make_bad_request_error
from anvil.errors.config import ConfigError
from anvil.evidence import revisions
from anvil.evidence.revisions import PromotionChange, Revision, RevisionState
from anvil.evidence.server import state_builder
from anvil.evidence.serving_state import ServingState
from anvil.evidence.store import EvidenceStore, EvidenceStoreError
from anvil.gateway.pipeline import Gateway
from anvil.quality import profile
from anvil.storage.serial_executor import SerialExecutor
from anvil.storage.threads import run_in_thread

PERMANENT_DOCUMENT_TYPES = ("preflight", "benchmark", "eval")
CACHE_DOCUMENT_TYPE = "answer"  # The only document type that can be deleted.


class _DocumentSubmission(Struct):
    document: Raw
    binding: str | None = None


class EvidenceService:
    def __init__(
        self,
        reactor: Reactor,
        wall_clock: WallClock,
        gateway: Gateway,
        get_active_profile: Callable[[], profile.QualityProfile],
        reload_config: Callable[[], None],
    ) -> None:
        self._reactor, self._gateway = reactor, gateway
        self._wall_clock = wall_clock
        self._get_active_profile, self._reload_config = get_active_profile, reload_config
        state_dir = self._config.server.state_dir
        self._store = EvidenceStore(state_dir)
        self._profile_path = profile.get_profile_path(state_dir)
        self._executor = SerialExecutor(reactor)  # Serializes the steps of promotions.
        self._active_revision: int | None = None

    @property
    def _config(self) -> Config:
        return self._gateway.routing.config

    async def get_serving_state(self) -> bytes:
        await state_builder.probe_local_tiers(self._gateway.routing)
        return msgspec.json.encode(self._build_serving_state())

    async def find_documents(self, document_type: str, key: str) -> bytes:
        _require_document_type(
            document_type, *PERMANENT_DOCUMENT_TYPES, CACHE_DOCUMENT_TYPE, revisions.DOCUMENT_TYPE
        )
        if document_type == revisions.DOCUMENT_TYPE:
            await self._executor.submit_task(self._resolve_pending_revision, skip_if_cancelled=True)
        documents = await self._run_disk_operation(self._store.find_documents, document_type, key)
        return b"[%b]" % b",".join(documents)

    async def store_document(self, document_type: str, key: str, body: bytes) -> None:
        _require_document_type(document_type, *PERMANENT_DOCUMENT_TYPES, CACHE_DOCUMENT_TYPE)
        submission = _decode_body(body, _DocumentSubmission)
        serving_state = self._build_serving_state()
        if submission.binding is not None and not serving_state.has_binding(submission.binding):
            message = "The model or its settings changed during the measurement. Run it again."
            raise ApiError(409, "fingerprint_changed", message)
        await self._run_disk_operation(
            self._store.add_document, document_type, key, bytes(submission.document)
        )

    async def delete_documents(self, document_type: str, key: str) -> None:
        _require_document_type(document_type, CACHE_DOCUMENT_TYPE)
        await self._run_disk_operation(self._store.delete_documents, document_type, key)

    async def begin_revision(self, body: bytes) -> int:
        """Store the revision in `body` as pending, and return its number.

        It stays active, and blocks other promotions, until `close_revision` or `release_revision`.
        The caller must therefore not cancel this call.
        """
        revision = _decode_body(body, Revision)
        return await self._executor.submit_task(partial(self._begin_revision, revision))

    async def write_profile(self, body: bytes) -> None:
        change = _decode_body(body, PromotionChange)
        await self._executor.submit_task(partial(self._write_profile, change))

    async def close_revision(self, revision_number: int, body: bytes) -> None:
        state = _decode_body(body, RevisionState)
        await self._executor.submit_task(partial(self._close_revision, revision_number, state))

    async def release_revision(self, revision_number: int) -> None:
        """Deactivate the revision after its connection has closed, whether or not it finished."""
        await self._executor.submit_task(partial(self._release_revision, revision_number))

    def _build_serving_state(self) -> ServingState:
        return state_builder.build_serving_state(self._gateway.routing, self._get_active_profile())

    async def _begin_revision(self, revision: Revision) -> int:
        if self._active_revision is not None:
            raise ApiError(409, "promotion_in_progress", "Another promotion is in progress.")
        revision_number = len(await self._resolve_pending_revision()) + 1
        await self._require_unchanged_base(revision.change)
        timestamp = datetime.fromtimestamp(self._wall_clock(), UTC).isoformat(timespec="seconds")
        await self._store_revision(
            replace(revision, number=revision_number, created_at=timestamp, state="pending")
        )
        self._active_revision = revision_number
        return revision_number

    async def _write_profile(self, change: PromotionChange) -> None:
        if self._active_revision is None:
            raise ApiError(
                409, "no_promotion", "The profile can be written only within a promotion."
            )
        old_profile = await self._run_disk_operation(profile.load_profile, self._profile_path)
        new_profile = change.apply_to_profile(old_profile)
        await self._run_disk_operation(profile.save_profile, new_profile, self._profile_path)

    async def _close_revision(self, revision_number: int, state: RevisionState) -> None:
        history = await self._load_history()
        if not history or revision_number != len(history):
            raise ApiError(409, "no_promotion", f"Revision {revision_number} is not the latest.")
        await self._store_revision(replace(history[-1], state=state))
        self._active_revision = None

    async def _release_revision(self, revision_number: int) -> None:
        if self._active_revision == revision_number:
            self._active_revision = None
            await self._resolve_pending_revision()

    async def _resolve_pending_revision(self) -> list[Revision]:
        """Finalize a pending revision that is no longer active, and return the history.

        The files on disk hold either the complete old state or the complete new state.
        """
        history = await self._load_history()
        if self._active_revision is None and history and history[-1].state == "pending":
            change = history[-1].change
            config, stored_profile = await self._run_disk_operation(self._load_config_and_profile)
            is_applied = change.is_applied(config.router.model_routes, stored_profile)
            active_routes = self._config.router.model_routes
            if is_applied != change.is_applied(active_routes, self._get_active_profile()):
                self._reload_config()
            history[-1] = replace(history[-1], state="unchecked" if is_applied else "abandoned")
            await self._store_revision(history[-1])
        return history

    async def _require_unchanged_base(self, change: PromotionChange) -> None:
        """Raise a 409 `ApiError` unless the next reload would apply `change` and nothing else."""
        config, stored_profile = await self._run_disk_operation(self._load_config_and_profile)
        if (
            config != self._config
            or stored_profile.measurements != self._get_active_profile().measurements
        ):
            message = "The config file has edits that are not applied. Run `anvil reload` first."
            raise ApiError(409, "config_not_applied", message)
        if not change.build_inverse().is_applied(config.router.model_routes, stored_profile):
            message = (
                "Promotion conflict: an alias or measurement that this change replaces was "
                "modified manually or by another promotion."
            )
            raise ApiError(409, "promotion_conflict", message)

    def _load_config_and_profile(self) -> tuple[Config, profile.QualityProfile]:
        return load_config(self._config.path), profile.load_profile(self._profile_path)

    async def _load_history(self) -> list[Revision]:
        entries = await self._run_disk_operation(
            self._store.find_documents, revisions.DOCUMENT_TYPE, ""
        )
        return revisions.build_history(
            msgspec.json.decode(entry, type=Revision) for entry in entries
        )

    async def _store_revision(self, revision: Revision) -> None:
        await self._run_disk_operation(
            self._store.add_document, revisions.DOCUMENT_TYPE, "", msgspec.json.encode(revision)
        )

    async def _run_disk_operation[T](self, operation: Callable[..., T], *arguments: object) -> T:
        try:
            return await run_in_thread(self._reactor, operation, *arguments)
        except (EvidenceStoreError, ConfigError, profile.ProfileError, OSError) as error:
            raise ApiError(500, "state_unusable", str(error)) from None


def _require_document_type(document_type: str, *allowed_types: str) -> None:
    if document_type not in allowed_types:
        message = f"This route accepts only these kinds of evidence: {', '.join(allowed_types)}."
        raise ApiError(404, "not_found", message)


def _decode_body(body: bytes, body_type: Any) -> Any:
    check_depth(body)
    try:
        return msgspec.json.decode(body, type=body_type)
    except (ValueError, RecursionError) as error:
        raise make_bad_request_error(f"The body is not valid: {error}.") from None
