// Light and dark themes. The system's theme applies unless the user has stored an override.

import { h, requestRender } from "./dom.js";
import { renderIcon } from "./icons.js";

const THEME_STORAGE_KEY = "anvil.theme";
const darkSchemeQuery = matchMedia("(prefers-color-scheme: dark)");
const getSystemTheme = () => (darkSchemeQuery.matches ? "dark" : "light");

/** Return a button that toggles the theme. Selecting the system's theme removes the override. */
export function renderThemeButton() {
  const currentTheme = localStorage.getItem(THEME_STORAGE_KEY) ?? getSystemTheme();
  const nextTheme = currentTheme === "dark" ? "light" : "dark";
  const toggleTheme = () => {
    if (nextTheme === getSystemTheme()) localStorage.removeItem(THEME_STORAGE_KEY);
    else localStorage.setItem(THEME_STORAGE_KEY, nextTheme);
    applyTheme();
  };
  const title = `Use the ${nextTheme} theme`;
  return h(
    "button.borderless",
    { "aria-label": title, title, onclick: toggleTheme },
    renderIcon(nextTheme),
  );
}

function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(THEME_STORAGE_KEY) ?? "";
  requestRender();
}

darkSchemeQuery.addEventListener("change", applyTheme);
applyTheme();
