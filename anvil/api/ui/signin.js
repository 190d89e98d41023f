// The sign-in form, which replaces a view when the gateway returns 401 or 403.

import { hasToken, storeToken } from "./api.js";
import { h } from "./dom.js";
import { renderIcon } from "./icons.js";
import { buildHref } from "./router.js";

/** Return a form that stores the submitted token and then refreshes `poller`. */
export function renderSignInForm(poller) {
  const submitToken = (event) => {
    event.preventDefault();
    storeToken(event.target.elements.token.value.trim());
    poller.refreshData();
  };
  return h(
    "form.card.signin",
    { onsubmit: submitToken },
    h("span.large-icon", renderIcon("lock")),
    h("h1", "This gateway needs a token"),
    h(
      "p.muted",
      ["Use the one that ", h("code", "server.auth_env"), " names, or the operator's, from "],
      [h("code", "operator.token"), " in the state directory. It is kept until this tab closes."],
    ),
    h("label", "Token", renderTokenInput()),
    h("p.status-message.error", { role: "alert" }, hasToken() && renderAuthError(poller.error)),
    h("button.primary", "Sign in"),
  );
}

function renderTokenInput() {
  return h("input", {
    name: "token",
    type: "password",
    required: true,
    autocomplete: "current-password",
    pattern: "[ -~]+",
    title: "A token has only ASCII letters, digits and signs.",
    afterMount: (input) => input.focus(),
  });
}

function renderAuthError(error) {
  if (error.status === 401) return "The gateway does not know that token.";
  if (error.code !== "permission_denied") return error.message;
  const playgroundLink = h("a", { href: buildHref("playground") }, "the playground");
  return ["That is a client's key, which opens only ", playgroundLink, "."];
}
