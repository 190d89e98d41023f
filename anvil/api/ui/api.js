// HTTP client for the gateway. The token is stored for this tab only, and sent only in a header.

const TOKEN_STORAGE_KEY = "anvil.token";
const GET_TIMEOUT_MS = 15_000;

/** An error that the gateway reported, with its HTTP `status` and its error `code`. */
export class ApiError extends Error {
  constructor(status, errorBody) {
    super(errorBody?.message ?? `The gateway returned HTTP ${status}.`);
    this.status = status;
    this.code = errorBody?.code;
  }
}

/** Return true if a token is stored for this tab. */
export const hasToken = () => sessionStorage.getItem(TOKEN_STORAGE_KEY) !== null;

/** Store `token` until the tab closes. */
export const storeToken = (token) => sessionStorage.setItem(TOKEN_STORAGE_KEY, token);

/** Remove the stored token. */
export const removeToken = () => sessionStorage.removeItem(TOKEN_STORAGE_KEY);

/** Return the JSON body at `path`, or null on a 404. Throw `ApiError` on any other error status. */
export async function getJson(path) {
  const response = await sendRequest(path, { signal: AbortSignal.timeout(GET_TIMEOUT_MS) });
  if (response.status === 404) return null;
  if (!response.ok) throw await readApiError(response);
  return response.json();
}

/** Post `body` to `path` as JSON. Return the `Response`, whatever its status. */
export function postJson(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  return sendRequest(path, { method: "POST", headers, body: JSON.stringify(body), signal });
}

/** Read the body of a failed `response`, which need not be JSON. Return an `ApiError`. */
export async function readApiError(response) {
  const body = await response.json().catch(() => null);
  return new ApiError(response.status, body?.error);
}

/**
 * Yield each parsed chunk of a Chat Completions stream. Throw on an error event, or if the stream
 * ends before `[DONE]`.
 */
export async function* readChatChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let result = await reader.read(); !result.done; result = await reader.read()) {
    const lines = (partialLine + result.value).split("\n");
    partialLine = lines.pop();
    for (const dataLine of lines.filter((line) => line.startsWith("data:"))) {
      const data = dataLine.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(response.status, chunk.error);
      yield chunk;
    }
  }
  throw new Error("The stream ended before the reply was complete.");
}

function sendRequest(path, options) {
  const headers = { ...options.headers };
  if (hasToken()) headers.Authorization = `Bearer ${sessionStorage.getItem(TOKEN_STORAGE_KEY)}`;
  return fetch(path, { ...options, headers });
}
