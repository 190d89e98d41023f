// The page layout that all views share: header, navigation and error banner.

import { ApiError, hasToken, removeToken } from "./api.js";
import { h, requestRender } from "./dom.js";
import { formatTime } from "./format.js";
import { renderIcon } from "./icons.js";
import { buildHref } from "./router.js";
import { renderThemeButton } from "./theme.js";
import { renderNotice } from "./widgets.js";

/** Return the header, with a link for each of `views`, and the `main` element around `content`. */
export function renderLayout(views, activeViewName, poller, content) {
  const renderNavLink = ([viewName, view]) =>
    h(
      "a",
      { href: buildHref(viewName), "aria-current": viewName === activeViewName && "page" },
      renderIcon(viewName),
      h("span", view.TITLE),
    );
  return [
    h(
      "header.app-header",
      h(
        "a.brand",
        { href: buildHref("overview") },
        h("img", { src: "ui/logo.svg", alt: "" }),
        "anvil",
      ),
      h("nav", { "aria-label": "Views" }, [...views].map(renderNavLink)),
      h(
        ".toolbar",
        !poller.isAccessDenied && renderPauseButton(poller),
        renderThemeButton(),
        hasToken() && renderSignOutButton(),
      ),
    ),
    h(
      "main",
      { key: activeViewName, afterMount: () => scrollTo(0, 0) },
      poller.error && !poller.isAccessDenied && renderErrorBanner(poller),
      content,
    ),
  ];
}

function renderPauseButton(poller) {
  const [variant, label] = poller.isPaused
    ? ["", "Paused"]
    : poller.error
      ? ["error", "Offline"]
      : ["success", "Live"];
  const togglePolling = () => {
    poller.isPaused = !poller.isPaused;
    poller.refreshDataIfActive();
    requestRender();
  };
  const title = poller.isPaused ? "Resume updates" : "Pause updates";
  return h(
    "button.borderless",
    { title, onclick: togglePolling },
    h("span.status-dot", { class: variant }),
    label,
  );
}

function renderSignOutButton() {
  const signOut = () => {
    removeToken();
    location.reload(); // Discards all data that was fetched with the token.
  };
  return h(
    "button.borderless",
    { "aria-label": "Sign out", title: "Sign out", onclick: signOut },
    renderIcon("signOut"),
  );
}

function renderErrorBanner({ error, lastSuccessAt }) {
  const message = error instanceof ApiError ? error.message : "The gateway cannot be reached.";
  const lastSuccessText = lastSuccessAt
    ? ` Its last answer was at ${formatTime(lastSuccessAt)}.`
    : "";
  return h("div", { role: "alert" }, renderNotice("error", h("strong", message), lastSuccessText));
}
