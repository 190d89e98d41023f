"""A client for the parts of ComfyUI's HTTP API that a job uses."""

import json
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any
from urllib.parse import quote, urlencode

import msgspec
from msgspec import Struct
from twisted.logger import Logger

from anvil.config.secrets import read_secret
from anvil.config.sections.media import MediaServiceConfig
from anvil.media.jobs.model import ComfyOutputFile, JobFailedError
from anvil.wire.fetch import FetchError, FetchResponse, HttpFetcher

TIMEOUT_S = 30
DOWNLOAD_TIMEOUT_S = 900
MAX_RESPONSE_BYTES = 8 * 2**20
MAX_OUTPUTS = 64

_log = Logger()


class ComfyUnavailableError(Exception):
    """ComfyUI returned no usable response. The request may or may not have taken effect."""


class QueueState(Enum):
    PENDING = "pending"
    RUNNING = "running"


class _ComfyQueue(Struct):
    """The response of `/queue`. Each item is an array with the prompt id at index 1."""

    queue_running: list[list[Any]]
    queue_pending: list[list[Any]]


class _ComfyPromptResponse(Struct):
    prompt_id: str


class _ComfyStatus(Struct):
    status_str: str
    messages: list[tuple[str, dict[str, Any]]] = []


class ComfyHistoryEntry(Struct):
    status: _ComfyStatus | None = None  # If absent, `outputs` determines success.
    outputs: dict[str, dict[str, Any]] = {}

    def get_output_files(self, output_nodes: tuple[str, ...]) -> tuple[ComfyOutputFile, ...]:
        """Return the files that `output_nodes` saved.

        Raise `JobFailedError` if the run failed, a node saved no file, or there are more than
        `MAX_OUTPUTS` files.
        """
        if self.status and self.status.status_str != "success":
            raise self._make_job_error(self.status)
        files_by_node = [
            list(_iter_node_files(self.outputs.get(node, {}))) for node in output_nodes
        ]
        if not all(files_by_node):
            raise JobFailedError("no_output", "An output node of the workflow saved no file.")
        files = tuple(file for node_files in files_by_node for file in node_files)
        if len(files) > MAX_OUTPUTS:
            message = f"The workflow produced more than {MAX_OUTPUTS} files."
            raise JobFailedError("too_many_outputs", message)
        return files

    @staticmethod
    def _make_job_error(status: _ComfyStatus) -> JobFailedError:
        events = dict(status.messages)
        if "execution_interrupted" in events:
            return JobFailedError("interrupted", "The job was interrupted in ComfyUI.")
        error = events.get("execution_error", {})
        exception_type = str(error.get("exception_type", "an error"))[:100]
        _log.warn(
            "ComfyUI failed in node {node!r} with {exception_type!r}",
            node=error.get("node_id"),
            exception_type=exception_type,
        )
        return JobFailedError(
            "execution_failed", f"ComfyUI failed with {exception_type}. See its log for details."
        )


def _iter_node_files(node_output: dict[str, Any]) -> Iterator[ComfyOutputFile]:
    """Yield a node's files. Their key depends on the node (`images`, `gifs`), among other data."""
    for items in node_output.values():
        for item in items if isinstance(items, list) else ():
            if isinstance(item, dict) and isinstance(name := item.get("filename"), str):
                subfolder = str(item.get("subfolder") or "")
                yield ComfyOutputFile(name, subfolder, str(item.get("type", "output")))


class ComfyClient:
    def __init__(self, fetcher: HttpFetcher, service: MediaServiceConfig) -> None:
        self._fetcher = fetcher
        self._base_url = service.base_url
        self._headers = {"Content-Type": "application/json"}
        if token := read_secret(service.auth_env):
            self._headers["Authorization"] = f"Bearer {token}"

    async def submit_prompt(self, prompt_id: str, graph: bytes) -> str:
        """Queue `graph` and return its prompt id. Old ComfyUI versions ignore `prompt_id`."""
        response = await self._send_request(
            "/prompt", {"prompt": msgspec.Raw(graph), "prompt_id": prompt_id}
        )
        if 400 <= response.status < 500:
            # The reasons name nodes and model files, which only the operator may see.
            reasons = _format_validation_errors(response)
            _log.warn("ComfyUI refused a graph: {reasons!r}", reasons=reasons)
            raise JobFailedError(
                "graph_refused",
                "ComfyUI refused the workflow: a model or node may be missing, or a value out of "
                "its range. The gateway's log has the reasons.",
            )
        return _parse_response(response, _ComfyPromptResponse).prompt_id

    async def get_queue_state(self, prompt_id: str) -> QueueState | None:
        queue = _parse_response(await self._send_request("/queue"), _ComfyQueue)
        if any(item[1:2] == [prompt_id] for item in queue.queue_running):
            return QueueState.RUNNING
        if any(item[1:2] == [prompt_id] for item in queue.queue_pending):
            return QueueState.PENDING
        return None

    async def find_prompt(self, prompt_id: str) -> QueueState | ComfyHistoryEntry | None:
        # A prompt moves from the queue to the history, so checking in this order cannot miss it.
        if queue_state := await self.get_queue_state(prompt_id):
            return queue_state
        response = await self._send_request(f"/history/{quote(prompt_id, safe='')}")
        return _parse_response(response, dict[str, ComfyHistoryEntry]).get(prompt_id)

    async def cancel_prompt(self, prompt_id: str, queue_state: QueueState) -> None:
        """Delete a pending prompt, or interrupt a running one.

        Both endpoints always return 200, so only `get_queue_state` can confirm the cancellation.
        """
        if queue_state is QueueState.PENDING:
            await self._send_request("/queue", {"delete": [prompt_id]})
        else:
            await self._send_request("/interrupt", {"prompt_id": prompt_id})

    async def download_file(
        self, file: ComfyOutputFile, max_bytes: int, on_chunk: Callable[[bytes], object]
    ) -> None:
        try:
            response = await self._fetcher.fetch_url(
                "GET",
                f"{self._base_url}/view?{urlencode(msgspec.structs.asdict(file))}",
                headers=self._headers,
                timeout=DOWNLOAD_TIMEOUT_S,
                max_bytes=max_bytes,
                on_chunk=on_chunk,
            )
        except FetchError as error:
            if error.failure_type == "oversized":
                message = "The output is larger than the workflow's max_artifact_bytes."
                raise JobFailedError("artifact_too_large", message) from None
            raise ComfyUnavailableError(str(error)) from None
        if response.status >= 500:
            raise ComfyUnavailableError(f"it returned HTTP {response.status}")
        if not response.is_success:
            raise JobFailedError("output_missing", "ComfyUI no longer has the output file.")

    async def _send_request(self, path: str, body: object = None) -> FetchResponse:
        try:
            return await self._fetcher.fetch_url(
                "GET" if body is None else "POST",
                self._base_url + path,
                headers=self._headers,
                body=None if body is None else msgspec.json.encode(body),
                timeout=TIMEOUT_S,
                max_bytes=MAX_RESPONSE_BYTES,
            )
        except FetchError as error:
            raise ComfyUnavailableError(str(error)) from None


def _parse_response[T](response: FetchResponse, response_type: type[T]) -> T:
    if not response.is_success:
        raise ComfyUnavailableError(f"it returned HTTP {response.status}")
    try:
        # ComfyUI writes NaN for a node that always reruns, and msgspec cannot decode NaN.
        return msgspec.convert(json.loads(response.body), response_type)
    except ValueError, RecursionError, msgspec.ValidationError:
        raise ComfyUnavailableError("its response is not in ComfyUI's format") from None


class _ComfyErrorDetail(Struct):
    message: str = ""
    details: str = ""


class _ComfyNodeErrors(Struct):
    errors: list[_ComfyErrorDetail] = []


class _ComfyErrorResponse(Struct):
    error: _ComfyErrorDetail
    node_errors: dict[str, _ComfyNodeErrors] = {}


def _format_validation_errors(response: FetchResponse) -> str:
    try:
        error_response = msgspec.json.decode(response.body, type=_ComfyErrorResponse)
    except msgspec.MsgspecError:
        return f"status {response.status}"
    node_messages = (
        f"node {node}: {detail.message} ({detail.details[:200]})"
        for node, node_errors in error_response.node_errors.items()
        for detail in node_errors.errors
    )
    return "; ".join([error_response.error.message, *node_messages])[:2000]
