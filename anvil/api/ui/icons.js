// Stroked SVG icons in a 24 by 24 viewBox.

import { h } from "./dom.js";

const ICON_PATHS = {
  overview: "M3 12h4l3-8 4 16 3-8h4",
  requests: "M3 19h6v-7h6V5h6",
  quality: "M4 4h6v6H4zM14 4h6v6h-6zM4 14h6v6H4zM14 17l2.5 2.5L21 14",
  models: "M12 3l8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9",
  media: "M3 5h18v14H3zM3 16l5-5 5 5 3-3 5 5M16 9h.01",
  playground: "M4 5h16v11h-9l-4 4v-4H4z",
  light:
    "M12 8a4 4 0 100 8 4 4 0 000-8zM12 2v2M12 20v2M2 12h2M20 12h2M5 5l1 1M18 18l1 1M5 19l1-1M18 6l1-1",
  dark: "M20 14.5A8.5 8.5 0 019.5 4 8.5 8.5 0 1020 14.5z",
  signOut: "M10 4H5v16h5M10 12h10M16 8l4 4-4 4",
  lock: "M5 11h14v9H5zM8 11V8a4 4 0 018 0v3",
  alert: "M12 4l9 16H3zM12 10v4M12 17h.01",
  arrow: "M5 12h14M14 7l5 5-5 5",
  check: "M5 13l4 4L19 7",
  cross: "M6 6l12 12M18 6L6 18",
};

/** Return the decorative SVG element for `name`, a key of `ICON_PATHS`. */
export function renderIcon(name) {
  return h(
    "svg.icon",
    { viewBox: "0 0 24 24", "aria-hidden": "true" },
    h("path", { d: ICON_PATHS[name] }),
  );
}
