// The filters, the theme and the dialog. Users' text is only ever set as text.
"use strict";

const CASES = JSON.parse(document.getElementById("cases").textContent);
CASES.forEach((item, number) => (item.number = number));

const filters = document.getElementById("filters");
const dialog = document.getElementById("details");
const darkSystem = matchMedia("(prefers-color-scheme: dark)");

function chosenCases() {
  const { op, dtype, show, text } = Object.fromEntries(new FormData(filters));
  const words = text.toLowerCase().split(/\s+/);
  const shown = { "": () => true, changed: (c) => c.changed, differs: (c) => c.differs.length };
  return CASES.filter(
    (c) =>
      (!op || c.op === op) &&
      (!dtype || c.dtype === dtype) &&
      (shown[show] ? shown[show](c) : c.state === show) &&
      words.every((word) => `${c.kernel} ${c.shape}`.toLowerCase().includes(word)),
  );
}

function applyFilters() {
  const chosen = new Set(chosenCases().map((c) => String(c.number)));
  for (const row of document.querySelectorAll(".grid tr[data-case]")) {
    row.hidden = !chosen.has(row.dataset.case);
  }
  for (const part of document.querySelectorAll(".grid tbody, .grid")) {
    part.hidden = !part.querySelector("tr[data-case]:not([hidden])");
  }
  document.getElementById("no-match").hidden = chosen.size > 0;
  document.getElementById("count").value = `${chosen.size} of ${CASES.length} cases`;
  document.dispatchEvent(new Event("redraw"));
}

// The filters live in the address, so that a view can be reloaded or sent to someone.
function saveFilters() {
  const address = new URL(location);
  address.search = new URLSearchParams([...new FormData(filters)].filter(([, value]) => value));
  history.replaceState(null, "", address);
}

function restoreFilters() {
  for (const [name, value] of new URLSearchParams(location.search)) {
    const field = filters.elements.namedItem(name);
    if (!field) continue;
    field.value = value;
    if (field.selectedIndex < 0) field.value = "";
  }
}

function openCase(number, check) {
  const body = document.getElementById(`case-${number}`).content.cloneNode(true);
  const checks = [...body.querySelectorAll("details")];
  const wanted =
    checks.find((part) => part.dataset.check === check) ??
    checks.find((part) => part.querySelector(".failed")) ??
    checks.find((part) => part.querySelector(".differs"));
  if (wanted) {
    wanted.open = true;
    body.querySelector("dl").after(wanted);
  }
  dialog.lastElementChild.replaceChildren(body);
  dialog.showModal();
  dialog.scrollTop = 0;
}

async function copyCommand(button) {
  const code = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(code); // a page served over plain HTTP has no clipboard
    button.textContent = "Selected";
  }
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
  document.dispatchEvent(new Event("redraw"));
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  const owner = button?.closest("[data-case]");
  if (owner) openCase(owner.dataset.case, button.dataset.check);
  else if (button?.matches(".copy")) copyCommand(button);
  else if (button?.id === "theme") setTheme(isDark() ? "light" : "dark");
});
// Not on click: the click that follows a press on a chart would close the dialog that it opened.
dialog.addEventListener("pointerdown", ({ target }) => target === dialog && dialog.close());
filters.addEventListener("submit", (event) => event.preventDefault());
filters.addEventListener("input", () => (applyFilters(), saveFilters()));
darkSystem.addEventListener("change", () => setTheme());

// The charts' scripts are megabytes, so the first screen is painted before they are asked for.
function loadCharts() {
  for (const name of ["plotly.min.js", document.body.dataset.history, "plots.js", "charts.js"]) {
    const script = document.createElement("script");
    document.head.append(Object.assign(script, { async: false, src: `samebits/${name}` }));
  }
}

addEventListener("load", () => setTimeout(loadCharts, 50));
setTheme();
restoreFilters();
applyFilters();
