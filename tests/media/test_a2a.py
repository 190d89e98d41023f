import json

from a2a import types
from google.protobuf.json_format import ParseDict

from anvil.media.protocols import a2a
from tests.media.base import MediaGatewayTestCase, build_rpc_request

HEADERS = {"A2A-Version": "1.0"}
WORKFLOW_REQUEST = {"workflowId": "image.blank", "parameters": {"width": 16.0}}


def build_send_params(part=None, should_wait=True, **message):
    parts = [part or {"data": WORKFLOW_REQUEST}]
    return {
        "message": {"messageId": "m1", "role": "ROLE_USER", "parts": parts, **message},
        "configuration": {"returnImmediately": not should_wait},
    }


def summarize_events(stream):
    """Return each event's type and task state. `ParseDict` rejects unknown fields."""
    summaries = []
    for event in stream.events:
        ParseDict(event["result"], types.StreamResponse())
        [(event_type, content)] = event["result"].items()
        state = content.get("status", {}).get("state", "").removeprefix("TASK_STATE_")
        summaries.append(f"{event_type} {state}".strip())
    return summaries


class A2aTestCase(MediaGatewayTestCase):
    def setUp(self):
        super().setUp()
        self.start_media_gateway('public_url = "https://anvil.example/ai/"')

    def open_rpc(self, method, params, headers=HEADERS):
        return self.anvil.open_request(
            "POST", "/a2a", build_rpc_request(method, params), headers=headers
        )

    async def call_rpc(self, method, params, headers=HEADERS):
        message = (await self.open_rpc(method, params, headers).wait_until_closed()).json
        return message["error"]["code"] if "error" in message else message["result"]


class A2aTests(A2aTestCase):
    async def test_the_agent_card_lists_workflows_whose_service_is_down(self):
        await self.comfy.stop_server()
        response = await self.anvil.get("/.well-known/agent-card.json")
        agent_card = ParseDict(response.json, types.AgentCard())
        assert [skill.id for skill in agent_card.skills] == ["image.blank@v1"]
        assert agent_card.supported_interfaces[0].url == "https://anvil.example/ai/a2a"
        assert agent_card.security_schemes["bearer"].http_auth_security_scheme.scheme == "Bearer"

    async def test_a_stream_sends_every_task_event_in_order(self):
        stream = await self.open_rpc(
            "SendStreamingMessage", build_send_params(contextId="a\u2028b")
        ).wait_until_closed()
        assert summarize_events(stream) == [
            "task SUBMITTED",
            "statusUpdate WORKING",
            "artifactUpdate",
            "statusUpdate COMPLETED",
        ]
        assert stream.is_complete
        assert stream.body.isascii()
        assert stream.events[0]["result"]["task"]["contextId"] == "a\u2028b"

    async def test_a_task_can_be_resubscribed_and_canceled_after_its_stream_is_aborted(self):
        self.comfy.should_hold = True
        first = await self.open_rpc("SendStreamingMessage", build_send_params()).wait_for_body(
            b"WORKING"
        )
        task_params = {"id": first.events[0]["result"]["task"]["id"]}
        first.abort_connection()
        second = await self.open_rpc("SubscribeToTask", task_params).wait_for_body(b"WORKING")
        canceled = ParseDict(await self.call_rpc("CancelTask", task_params), types.Task())
        assert canceled.status.state == types.TaskState.TASK_STATE_CANCELED
        assert summarize_events(await second.wait_until_closed()) == [
            "task WORKING",
            "statusUpdate CANCELED",
        ]
        assert await self.call_rpc("SubscribeToTask", task_params) == -32004

    async def test_a_slow_task_sends_heartbeats_on_unary_and_streamed_responses(self):
        self.patch(a2a, "HEARTBEAT_S", 0.01)
        self.comfy.should_hold = True
        unary_response = await self.open_rpc("SendMessage", build_send_params()).wait_for_body(
            b"   "
        )
        await self.open_rpc("SendStreamingMessage", build_send_params()).wait_for_body(b":\n\n" * 5)
        await self.wait_until(lambda: self.comfy.queue)
        self.comfy.finish_prompt("execution_error")
        reply = ParseDict(
            (await unary_response.wait_until_closed()).json["result"], types.SendMessageResponse()
        )
        assert reply.task.status.state == types.TaskState.TASK_STATE_FAILED
        assert "ComfyUI failed" in reply.task.status.message.parts[0].text

    async def test_shutdown_does_not_wait_for_task_subscribers(self):
        self.comfy.should_hold = True
        stream = await self.open_rpc("SendStreamingMessage", build_send_params()).wait_for_body(
            b"WORKING"
        )
        unary_response = await self.open_rpc("SendMessage", build_send_params()).wait_for_body()
        await self.wait_until(lambda: self.comfy.queue)
        await self.anvil.stop_gateway(should_abort=False)
        final_messages = [
            (await stream.wait_until_closed()).events[-1],
            (await unary_response.wait_until_closed()).json,
        ]
        reasons = [message["error"]["data"][0]["reason"] for message in final_messages]
        assert reasons == ["SHUTTING_DOWN"] * 2
        assert stream.is_complete and unary_response.is_complete and self.comfy.queue

    async def test_the_same_message_or_key_is_the_same_task(self):
        async def submit_task(*args, **message):
            params = build_send_params(*args, should_wait=False, **message)
            return (await self.call_rpc("SendMessage", params))["task"]["id"]

        assert await submit_task() == await submit_task() != await submit_task(messageId="m2")
        keyed_request = WORKFLOW_REQUEST | {"idempotencyKey": "k"}
        task_id = await submit_task({"data": keyed_request})
        assert await submit_task({"text": json.dumps(keyed_request)}) == task_id


class A2aErrorTests(A2aTestCase):
    async def complete_task(self):
        return (await self.call_rpc("SendMessage", build_send_params()))["task"]["id"]

    async def assert_rpc_error(self, method, params, expected_code, headers=HEADERS):
        """Assert that the call fails with `expected_code`, and creates no job."""
        jobs = (await self.anvil.get("/v1/media/jobs")).json["data"]
        assert await self.call_rpc(method, params, headers) == expected_code
        assert (await self.anvil.get("/v1/media/jobs")).json["data"] == jobs
        assert len(self.comfy.submitted_prompts) == len(jobs)

    async def test_getting_an_unknown_task(self):
        await self.assert_rpc_error("GetTask", {"id": "job_0"}, -32001)

    async def test_sending_to_an_unknown_task(self):
        await self.assert_rpc_error("SendMessage", build_send_params(taskId="job_0"), -32001)

    async def test_canceling_a_completed_task(self):
        await self.assert_rpc_error("CancelTask", {"id": await self.complete_task()}, -32002)

    async def test_sending_with_a_push_notification_config(self):
        configuration = {"configuration": {"taskPushNotificationConfig": {"url": "x"}}}
        await self.assert_rpc_error("SendMessage", build_send_params() | configuration, -32003)

    async def test_creating_a_push_notification_config(self):
        await self.assert_rpc_error("CreateTaskPushNotificationConfig", {}, -32003)

    async def test_sending_to_an_existing_task(self):
        params = build_send_params(taskId=await self.complete_task())
        await self.assert_rpc_error("SendMessage", params, -32004)

    async def test_listing_tasks(self):
        await self.assert_rpc_error("ListTasks", {}, -32004)

    async def test_a_text_part_that_is_not_json(self):
        params = build_send_params({"text": "draw a cat"})
        await self.assert_rpc_error("SendMessage", params, -32005)

    async def test_a_url_part(self):
        params = build_send_params({"url": "file:///x"})
        await self.assert_rpc_error("SendStreamingMessage", params, -32005)

    async def test_an_unknown_field_in_the_workflow_request(self):
        params = build_send_params({"data": WORKFLOW_REQUEST | {"graph": {}}})
        await self.assert_rpc_error("SendMessage", params, -32602)

    async def test_an_unknown_workflow(self):
        params = build_send_params({"data": {"workflowId": "absent"}})
        await self.assert_rpc_error("SendStreamingMessage", params, -32602)

    async def test_null_params(self):
        await self.assert_rpc_error("GetTask", None, -32602)

    async def test_an_unknown_method(self):
        await self.assert_rpc_error("message/send", {}, -32601)

    async def test_a_missing_version_header(self):
        await self.assert_rpc_error("SendMessage", build_send_params(), -32009, headers={})
