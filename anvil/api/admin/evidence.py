"""Operator routes for evidence documents, captured requests and promotions."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from twisted.internet.defer import Deferred

from anvil.api.site import NO_STORE_HEADER, ApiSite, make_json_response
from anvil.auth.caller import CallerRole
from anvil.wire.request import HttpRequest, HttpResponse

MAX_DOCUMENT_BYTES = 8 * 2**20


class EvidenceBackend(Protocol):
    """The evidence service's interface. `api` and `evidence` may not import each other."""

    async def get_serving_state(self) -> bytes: ...
    async def find_documents(self, document_type: str, key: str) -> bytes: ...
    async def store_document(self, document_type: str, key: str, body: bytes) -> None: ...
    async def delete_documents(self, document_type: str, key: str) -> None: ...
    async def begin_revision(self, body: bytes) -> int: ...
    async def write_profile(self, body: bytes) -> None: ...
    async def close_revision(self, revision_number: int, body: bytes) -> None: ...
    async def release_revision(self, revision_number: int) -> None: ...


def register_evidence_routes(
    site: ApiSite,
    get_backend: Callable[[], EvidenceBackend],
    read_capture: Callable[[], Awaitable[bytes]],
) -> None:
    document_path = "/v1/admin/evidence/<document_type>"

    @site.register_route("/v1/admin/survey", role=CallerRole.OPERATOR)
    async def handle_serving_state(request: HttpRequest) -> HttpResponse:
        return HttpResponse(200, await get_backend().get_serving_state(), headers=NO_STORE_HEADER)

    @site.register_route(document_path, role=CallerRole.OPERATOR)
    async def handle_find_documents(request: HttpRequest, document_type: str) -> HttpResponse:
        documents = await get_backend().find_documents(document_type, request.query.get("key", ""))
        return HttpResponse(200, documents, headers=NO_STORE_HEADER)

    @site.register_route(
        document_path, ["POST"], role=CallerRole.OPERATOR, max_body_bytes=MAX_DOCUMENT_BYTES
    )
    async def handle_store_document(request: HttpRequest, document_type: str) -> HttpResponse:
        await get_backend().store_document(
            document_type, request.query.get("key", ""), request.body
        )
        return make_json_response({}, 201)

    @site.register_route(document_path, ["DELETE"], role=CallerRole.OPERATOR)
    async def handle_delete_documents(request: HttpRequest, document_type: str) -> HttpResponse:
        await get_backend().delete_documents(document_type, request.query.get("key", ""))
        return make_json_response({})

    @site.register_route("/v1/admin/capture", role=CallerRole.OPERATOR)
    async def handle_read_capture(request: HttpRequest) -> HttpResponse:
        return HttpResponse(200, await read_capture(), b"application/jsonl", NO_STORE_HEADER)


def register_promotion_routes(site: ApiSite, get_backend: Callable[[], EvidenceBackend]) -> None:
    @site.register_route(
        "/v1/admin/revisions", ["POST"], role=CallerRole.OPERATOR, max_body_bytes=MAX_DOCUMENT_BYTES
    )
    async def handle_begin_revision(request: HttpRequest) -> None:
        """Hold the promotion lock while the response is open, so a client crash releases it."""
        disconnected = _suppress_cancellation(request)
        revision_number = await get_backend().begin_revision(request.body)
        try:
            request.start_response(200, b"text/plain", NO_STORE_HEADER)
            request.write(b"%d" % revision_number)
            await disconnected
        finally:
            await get_backend().release_revision(revision_number)

    @site.register_route(
        "/v1/admin/revisions/<int:revision_number>", ["PATCH"], role=CallerRole.OPERATOR
    )
    async def handle_close_revision(request: HttpRequest, revision_number: int) -> HttpResponse:
        _suppress_cancellation(request)
        await get_backend().close_revision(revision_number, request.body)
        return make_json_response({})

    @site.register_route(
        "/v1/admin/profile", ["PATCH"], role=CallerRole.OPERATOR, max_body_bytes=MAX_DOCUMENT_BYTES
    )
    async def handle_write_profile(request: HttpRequest) -> HttpResponse:
        _suppress_cancellation(request)
        await get_backend().write_profile(request.body)
        return make_json_response({})


def _suppress_cancellation(request: HttpRequest) -> Deferred[None]:
    """Keep the handler running after a disconnect. Return a Deferred that fires on disconnect.

    A write in a worker thread cannot be cancelled, so its handler must not be cancelled either.
    """
    disconnected: Deferred[None] = Deferred()
    request.on_disconnect = lambda: disconnected.callback(None)
    return disconnected
