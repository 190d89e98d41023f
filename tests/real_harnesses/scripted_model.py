"""A scripted model that reads a file, edits it and finishes, using the tools in the request.

Each step requires the result of the previous one, so a lost tool result fails the task.
"""

import json

from anvil.testing.llamacpp import Reply, ToolCall

TASK = "In the notes file, replace the second word with anvil."
ORIGINAL_TEXT, EDITED_TEXT = "hello xyzzy", "hello anvil"
FINAL_MESSAGE = "The notes are up to date now."
AUXILIARY_RESPONSE = "Update the notes"
EDIT_MESSAGE = "Editing it."

READ_TOOL_NAMES = ("Read", "read", "read_files", "exec_command")
EDIT_TOOL_NAMES = ("Edit", "edit", "MultiEdit", "editor", "exec_command")


def make_scripted_model(notes_path):
    def generate_response(request):
        body = request.json
        tools = {tool["function"]["name"]: tool["function"] for tool in body.get("tools") or ()}
        transcript = json.dumps(body["messages"])
        if not tools:
            if "*file listing*" in transcript:
                return _build_aider_response(notes_path, transcript)
            return AUXILIARY_RESPONSE
        if EDIT_MESSAGE in transcript:
            exit_call = ToolCall("submit_and_exit", {"summary": FINAL_MESSAGE, "verified": True})
            return Reply(FINAL_MESSAGE, tool_calls=[exit_call] if exit_call.name in tools else [])
        if ORIGINAL_TEXT in transcript:
            command = f"sed -i 's/{ORIGINAL_TEXT}/{EDITED_TEXT}/' {notes_path}"
            tool_call = _build_tool_call(tools, EDIT_TOOL_NAMES, notes_path, command)
            return Reply(EDIT_MESSAGE, reasoning="One word changes.", tool_calls=[tool_call])
        if any(message["role"] == "tool" for message in body["messages"]):
            return f"The file was not shown to me: {body['messages'][-2:]}"
        tool_call = _build_tool_call(tools, READ_TOOL_NAMES, notes_path, f"cat {notes_path}")
        return Reply("Reading it.", tool_calls=[tool_call])

    return generate_response


def _build_aider_response(notes_path, transcript):
    """Return a reply for Aider, which uses no tools: it adds named files and applies listings."""
    if ORIGINAL_TEXT not in transcript:
        return f"Please add {notes_path.name} to the chat."
    return f"{FINAL_MESSAGE}\n\n{notes_path.name}\n```\n{EDITED_TEXT}\n```\n"


def _build_tool_call(tools, names, notes_path, command):
    tool = next(tools[name] for name in names if name in tools)
    values = {"path": str(notes_path), "filepath": str(notes_path), "cmd": command}
    values |= {
        "oldstring": ORIGINAL_TEXT,
        "oldtext": ORIGINAL_TEXT,
        "newstring": EDITED_TEXT,
        "newtext": EDITED_TEXT,
    }
    return ToolCall(tool["name"], _build_arguments(tool["parameters"], values))


def _build_arguments(schema, values):
    arguments = {}
    for name, property_schema in schema["properties"].items():
        if name in ("edits", "files"):
            arguments[name] = [_build_arguments(property_schema["items"], values)]
        elif value := values.get(name.lower().replace("_", "")):
            arguments[name] = value
    return arguments
