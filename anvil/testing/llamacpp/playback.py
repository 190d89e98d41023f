"""Write a generation to a connection, with the scripted delays, holds and ending."""

from anvil.testing.llamacpp.generation import DONE_EVENT, FakeGeneration, encode_event
from anvil.testing.script import Raw, Response, error
from anvil.testing.server import LAST_CHUNK, ReceivedRequest, encode_chunk

KV_CACHE_FULL_RESPONSE = error(500, "Context size has been exceeded.")
STREAM_HEADERS = {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"}
REPEAT_BLOCK_BYTES = 32 * 1024


async def send_generation(
    generation: FakeGeneration, request: ReceivedRequest, *, should_close_after_stream: bool
) -> None:
    if not generation.is_streaming:
        await _send_unstreamed(generation, request)
        return
    await _stream_tokens(generation, request)
    await _end_stream(generation, request)
    if should_close_after_stream:
        request.connection.close()


async def _send_unstreamed(generation: FakeGeneration, request: ReceivedRequest) -> None:
    reply, connection = generation.reply, request.connection
    if reply.hold_after is not None:
        await request.released.wait_until_fired()
    if reply.delay:
        await connection.wait_until_writable(reply.delay * len(generation.deltas))
    response = Response(200, generation.build_response_body())
    if reply.ending == "never":
        await connection.closed.wait_until_fired()
    elif reply.ending == "cut" or reply.ending == "reset":
        encoded_response = connection.encode_response(response)
        midpoint = (encoded_response.index(b"\r\n\r\n") + len(encoded_response)) // 2
        await _abort_response(request, encoded_response[:midpoint], reply.ending)
    else:
        connection.send_response(KV_CACHE_FULL_RESPONSE if reply.ending == "error" else response)


async def _stream_tokens(generation: FakeGeneration, request: ReceivedRequest) -> None:
    reply, connection = generation.reply, request.connection
    # Like llama.cpp, send the response head together with the first token.
    pending_bytes = connection.encode_head(200, STREAM_HEADERS)
    if opening_event := generation.encode_opening_event():
        pending_bytes += encode_chunk(opening_event)
    for sent_count, delta in enumerate(generation.deltas):
        if sent_count == reply.hold_after:
            await request.released.wait_until_fired()
        await connection.wait_until_writable(reply.delay)
        connection.write(pending_bytes + encode_chunk(generation.encode_delta_event(delta)))
        pending_bytes = b""
    if reply.hold_after is not None:
        await request.released.wait_until_fired()
    connection.write(pending_bytes)


async def _end_stream(generation: FakeGeneration, request: ReceivedRequest) -> None:
    connection = request.connection
    match ending := generation.reply.ending:
        case "done":
            connection.write(
                encode_chunk(generation.encode_closing_events())
                + encode_chunk(DONE_EVENT)
                + LAST_CHUNK
            )
        case "error":
            connection.write(encode_chunk(encode_event(KV_CACHE_FULL_RESPONSE.body)) + LAST_CHUNK)
        case "unfinished":
            connection.write(LAST_CHUNK)
        case "cut" | "reset":
            await _abort_response(request, b"", ending)
        case "never":
            await _repeat_tokens(generation, request)


async def _abort_response(request: ReceivedRequest, final_bytes: bytes, ending: str) -> None:
    raw = Raw(final_bytes, then="reset" if ending == "reset" else "close")
    await request.connection.send_raw(raw, request)


async def _repeat_tokens(generation: FakeGeneration, request: ReceivedRequest) -> None:
    delay = generation.reply.delay
    writes = [
        encode_chunk(generation.encode_delta_event(delta))
        for delta in generation.deltas or [{"content": "."}]
    ]
    if not delay:
        cycle_bytes = b"".join(writes)
        writes = [cycle_bytes * (REPEAT_BLOCK_BYTES // len(cycle_bytes) + 1)]
    while True:
        for data in writes:
            await request.connection.wait_until_writable(delay)
            request.connection.write(data)
