// Hash routing. The view and its parameters are in the URL fragment (#requests?id=...), so that
// every view can be linked to.

/** Parse the URL fragment. Return its `viewName` and its query `params`. */
export function getRoute() {
  const [viewName, query] = location.hash.slice(1).split("?");
  return { viewName, params: Object.fromEntries(new URLSearchParams(query)) };
}

/** Return the URL fragment for `viewName` with `params`, omitting those that are empty. */
export function buildHref(viewName, params = {}) {
  const query = String(new URLSearchParams(Object.entries(params).filter(([, value]) => value)));
  return query ? `#${viewName}?${query}` : `#${viewName}`;
}

/** Return the current URL fragment with `paramUpdates` merged into its parameters. */
export function buildHrefWithParams(paramUpdates) {
  const { viewName, params } = getRoute();
  return buildHref(viewName, { ...params, ...paramUpdates });
}

/** Apply `paramUpdates` without adding a history entry, as a filter changes on every keystroke. */
export function updateParams(paramUpdates) {
  location.replace(buildHrefWithParams(paramUpdates));
}
