// Entry point: connects the router, the poller and the views. A view module exports:
// - `TITLE`;
// - `getEndpoints(params)`, which returns the paths to poll, by name;
// - `renderView(data, params)`, where `data` has the response bodies under the same names.
// `params` holds the query parameters of the URL fragment.

import { patchChildren, RENDER_EVENT } from "./dom.js";
import { renderLayout } from "./layout.js";
import { Poller } from "./poller.js";
import { getRoute } from "./router.js";
import { renderSignInForm } from "./signin.js";
import * as media from "./views/media.js";
import * as models from "./views/models.js";
import * as overview from "./views/overview.js";
import * as playground from "./views/playground.js";
import * as quality from "./views/quality.js";
import * as requests from "./views/requests.js";

const VIEWS = new Map(Object.entries({ overview, requests, quality, models, media, playground }));
const poller = new Poller(
  () => VIEWS.get(getActiveViewName()).getEndpoints(getRoute().params),
  renderApp,
);
let animationFrameId;

function getActiveViewName() {
  const { viewName } = getRoute();
  return VIEWS.has(viewName) ? viewName : "overview";
}

function renderApp() {
  const viewName = getActiveViewName();
  const view = VIEWS.get(viewName);
  document.title = `${view.TITLE} · anvil`;
  const content = poller.isAccessDenied
    ? renderSignInForm(poller)
    : view.renderView(poller.data, getRoute().params);
  patchChildren(document.getElementById("app"), renderLayout(VIEWS, viewName, poller, content));
}

addEventListener("hashchange", () => {
  renderApp();
  poller.onRouteChange();
});
addEventListener(RENDER_EVENT, () => {
  cancelAnimationFrame(animationFrameId);
  animationFrameId = requestAnimationFrame(renderApp);
});
document.addEventListener("visibilitychange", () => poller.refreshDataIfActive());
renderApp();
poller.refreshData();
