"""Parse the raw bytes of an HTTP response for comparison."""

import json

import httptools


class ParsedHttpResponse:
    def __init__(self):
        self.status = None
        self.headers = {}
        self.body = b""
        self.is_complete = False

    def on_header(self, name, value):
        self.headers[name.decode().lower()] = value.decode()

    def on_body(self, data):
        self.body += data

    def on_message_complete(self):
        self.is_complete = True

    @property
    def is_streamed(self):
        return self.headers["content-type"] == "text/event-stream"

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        data = [event.removeprefix(b"data: ") for event in self.body.split(b"\n\n") if event]
        return ["[DONE]" if item == b"[DONE]" else json.loads(item) for item in data]

    @property
    def text(self):
        if not self.is_streamed:
            return self.json["choices"][0]["message"]["content"]
        chunks = [event for event in self.events if "choices" in event]
        return "".join(
            choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"]
        )


def parse_response(data):
    response = ParsedHttpResponse()
    parser = httptools.HttpResponseParser(response)
    parser.feed_data(data)
    response.status = parser.get_status_code()
    return response
