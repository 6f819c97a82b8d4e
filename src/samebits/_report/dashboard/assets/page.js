// The filters, the theme, and starting up. Users' text is only ever set as text.
"use strict";

const FILTERS = ["op", "dtype", "show", "text"];
const filters = document.getElementById("filters");
const darkSystem = matchMedia("(prefers-color-scheme: dark)");
const each = (selector, action) => document.querySelectorAll(selector).forEach(action);

function chosenCases() {
  const [op, dtype, show, text] = FILTERS.map(viewed);
  const words = text.toLowerCase().split(/\s+/);
  const hasVerdict = (c) =>
    show === "changed" ? c.changed : show === "differs" ? c.differs.length : c.state === show;
  return CASES.filter(
    (c) =>
      (!op || c.op === op) &&
      (!dtype || c.dtype === dtype) &&
      (!show || hasVerdict(c)) &&
      words.every((word) => `${c.kernel} ${c.shape}`.toLowerCase().includes(word)),
  );
}

function showFilters() {
  for (const key of FILTERS) {
    const [field, value] = [filters.elements[key], viewed(key)];
    if (field.value !== value) field.value = value;
    // Another machine's op may be missing here. The menu still says what is being asked for.
    if (field.selectedIndex < 0) field.add(new Option(value, value, false, true));
  }
  const chosen = new Set(chosenCases().map((c) => String(c.number)));
  each("#checks [data-case]", (part) => (part.hidden = !chosen.has(part.dataset.case)));
  each(".grid tbody, .grid, .family", (part) => {
    part.hidden = !part.querySelector("[data-case]:not([hidden])");
  });
  each("[data-cases]", (chip) => {
    chip.classList.toggle("dim", !chip.dataset.cases.split(" ").some((n) => chosen.has(n)));
  });
  document.getElementById("no-match").hidden = chosen.size > 0;
  document.getElementById("count").value = `${chosen.size} of ${CASES.length} case${CASES.length === 1 ? "" : "s"}`;
  each("#machines a", (link) => {
    link.search = queryWith({ ...NO_CASE, machine: null });
    link.hash = location.hash;
  });
}

function isDark() {
  const theme = document.documentElement.dataset.theme;
  return theme ? theme === "dark" : darkSystem.matches;
}

function setTheme(theme) {
  try {
    theme ??= localStorage.getItem("samebits-theme");
    if (theme) localStorage.setItem("samebits-theme", theme);
  } catch {
    // Without storage the choice lasts until the page is left.
  }
  if (theme) document.documentElement.dataset.theme = theme;
  document.dispatchEvent(new Event("view"));
}

// A site that nobody rebuilds would otherwise look as fresh as on its last night.
function showAge() {
  const days = Math.floor((Date.now() - Date.parse(document.querySelector("time").dateTime)) / 864e5);
  Object.assign(document.getElementById("age"), { hidden: !(days >= 2), textContent: `${days} days ago` });
}

filters.addEventListener("submit", (event) => event.preventDefault());
filters.addEventListener("input", ({ target: { name, value } }) => {
  // Back undoes a whole search, not one letter of it.
  go({ [name]: value }, { replace: name === "text" && Boolean(viewed("text") && value) });
});
document.getElementById("theme").addEventListener("click", () => setTheme(isDark() ? "light" : "dark"));
document.getElementById("all-kernels")?.addEventListener("click", ({ target }) => {
  each("#trust tbody", (row) => (row.hidden = false));
  target.remove();
});
darkSystem.addEventListener("change", () => setTheme());
document.addEventListener("view", showFilters);

// The charts' scripts are megabytes, so the first screen is painted before they are asked for.
const CHART_SCRIPTS = ["plotly.min", MACHINE_PAGES.get(SITE.machine), "plots", "history", "charts"];
addEventListener("load", () => setTimeout(() => CHART_SCRIPTS.forEach(loadScript), 50));
keepToMachine();
holdAnchor();
showAge();
setTheme();
