// The playground's chat state. It is held in memory only, and is never stored.

import { postJson, readApiError, readChatChunks } from "./api.js";

/** A list of turns, each a prompt and its streamed response. Calls `onChange` after each update. */
export class Conversation {
  turns = [];
  #abortController = null; // Set while a request is in flight.

  constructor(onChange) {
    this.onChange = onChange;
  }

  get isStreaming() {
    return this.#abortController !== null;
  }

  /** Append a turn for `prompt` and stream the response into it. A failure sets `errorMessage`. */
  async sendPrompt(prompt, settings) {
    const body = this.#buildRequestBody(prompt, settings);
    const turn = { prompt, model: settings.model, text: "", reasoning: "", isStreaming: true };
    this.turns.push(turn);
    this.#abortController = new AbortController();
    this.onChange();
    try {
      await this.#streamResponse(turn, body);
    } catch (error) {
      if (this.#abortController.signal.aborted) turn.isAborted = true;
      else
        turn.errorMessage =
          error instanceof TypeError ? "The connection to the gateway failed." : error.message;
    }
    turn.isStreaming = false;
    this.#abortController = null;
    this.onChange();
  }

  /** Abort the request in flight, if there is one. */
  abortRequest() {
    this.#abortController?.abort();
  }

  /** Abort the request in flight and remove every turn. */
  clearTurns() {
    this.abortRequest();
    this.turns = [];
    this.onChange();
  }

  #buildRequestBody(prompt, { model, systemPrompt, temperature, maxTokens }) {
    const answeredTurns = this.turns.filter((turn) => turn.text && !turn.errorMessage);
    return {
      model,
      messages: [
        ...(systemPrompt ? [{ role: "system", content: systemPrompt }] : []),
        ...answeredTurns.flatMap((turn) => [
          { role: "user", content: turn.prompt },
          { role: "assistant", content: turn.text },
        ]),
        { role: "user", content: prompt },
      ],
      stream: true,
      stream_options: { include_usage: true },
      ...(temperature && { temperature: Number(temperature) }),
      ...(maxTokens && { max_tokens: Number(maxTokens) }),
    };
  }

  async #streamResponse(turn, body) {
    const sentAt = performance.now();
    const response = await postJson("v1/chat/completions", body, this.#abortController.signal);
    const getAnvilHeader = (name) => response.headers.get(`X-Anvil-${name}`);
    Object.assign(turn, {
      requestId: getAnvilHeader("Request-Id"),
      // Named as in an attempt record, so that `formatTarget` accepts a turn too.
      tier_id: getAnvilHeader("Tier"),
      member_id: getAnvilHeader("Member"),
      workClass: getAnvilHeader("Work-Class"),
      attemptCount: Number(getAnvilHeader("Attempts")),
    });
    if (!response.ok) throw await readApiError(response);
    for await (const chunk of readChatChunks(response)) {
      const { delta, finish_reason: finishReason } = chunk.choices?.[0] ?? {};
      turn.text += delta?.content ?? delta?.refusal ?? "";
      turn.reasoning += delta?.reasoning_content ?? delta?.reasoning ?? "";
      turn.finishReason ??= finishReason;
      turn.completionTokens = chunk.usage?.completion_tokens ?? turn.completionTokens;
      if (turn.text || turn.reasoning) turn.firstTokenMs ??= performance.now() - sentAt;
      this.onChange();
    }
    turn.durationMs = performance.now() - sentAt;
  }
}
