// Polls the endpoints of the active view. It sends no periodic request while the tab is hidden.

import { getJson } from "./api.js";

const POLL_INTERVAL_MS = 2000;

/** The latest response of each endpoint, and the timer that refreshes them. */
export class Poller {
  error = null; // From the latest refresh.
  isPaused = false;
  lastSuccessAt = null; // Unix time, in seconds.
  #responsesByName = new Map();
  #latestRefreshId = 0; // Responses to an earlier refresh are discarded.
  #timerId;
  #requestedEndpointsJson;

  /** `getEndpoints()` returns the paths to poll now, by name. `onChange` follows each refresh. */
  constructor(getEndpoints, onChange) {
    this.getEndpoints = getEndpoints;
    this.onChange = onChange;
  }

  /** The response bodies received so far for the current endpoints, by name. */
  get data() {
    const loadedEndpoints = Object.entries(this.getEndpoints()).filter(
      ([name, path]) => this.#responsesByName.get(name)?.path === path,
    );
    return Object.fromEntries(
      loadedEndpoints.map(([name]) => [name, this.#responsesByName.get(name).body]),
    );
  }

  get isAccessDenied() {
    return [401, 403].includes(this.error?.status);
  }

  /** Fetch every current endpoint, then schedule the next refresh unless access is denied. */
  async refreshData() {
    clearTimeout(this.#timerId);
    const refreshId = ++this.#latestRefreshId;
    this.#requestedEndpointsJson = JSON.stringify(this.getEndpoints());
    const requests = Object.entries(this.getEndpoints()).map(async ([name, path]) => {
      const body = await getJson(path);
      if (refreshId === this.#latestRefreshId) this.#responsesByName.set(name, { path, body });
    });
    const results = await Promise.allSettled(requests);
    if (refreshId !== this.#latestRefreshId) return;
    this.error = results.find((result) => result.status === "rejected")?.reason ?? null;
    if (this.isAccessDenied) this.#responsesByName.clear();
    else this.#timerId = setTimeout(() => this.refreshDataIfActive(), POLL_INTERVAL_MS);
    if (!this.error) this.lastSuccessAt = Date.now() / 1000;
    this.onChange();
  }

  /**
   * Refresh if the endpoints have changed, so that a client-side filter causes no request.
   * While paused, refresh only if the new route's data is missing.
   */
  onRouteChange() {
    const isDataMissing = Object.keys(this.getEndpoints()).some((name) => !(name in this.data));
    const hasNewEndpoints = this.#requestedEndpointsJson !== JSON.stringify(this.getEndpoints());
    if (hasNewEndpoints && (isDataMissing || !this.isPaused)) this.refreshData();
  }

  /** Refresh unless polling is paused, access is denied or the tab is hidden. */
  refreshDataIfActive() {
    if (!(this.isPaused || this.isAccessDenied || document.hidden)) this.refreshData();
  }
}
