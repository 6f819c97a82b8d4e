// The address holds the whole view. Every control changes the address, and the page follows it, so
// a reload, a link and the Back button all show what the address says.
"use strict";

const SITE = JSON.parse(document.getElementById("site").textContent);
const CASES = SITE.cases.map((item, number) => ({ ...item, number }));
const MACHINE_PAGES = new Map(SITE.machines);
const NO_CASE = { case: null, run: null, check: null };
const darkSystem = matchMedia("(prefers-color-scheme: dark)");

const distinct = (values) => [...new Set(values)];
const forAll = (selector, action) => document.querySelectorAll(selector).forEach(action);

// Users' text is only ever added as text.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function withData(target, data) {
  Object.assign(target.dataset, data);
  return target;
}

const viewed = (key) => new URLSearchParams(location.search).get(key) ?? "";

function queryWith(changes) {
  const query = new URLSearchParams(location.search);
  for (const [key, value] of Object.entries(changes)) {
    if (value) query.set(key, value);
    else query.delete(key);
  }
  return query.size ? `?${query}` : "";
}

function go(changes, { replace = false } = {}) {
  const query = queryWith(changes);
  if (query === location.search) return;
  history[replace ? "replaceState" : "pushState"](null, "", location.pathname + query + location.hash);
  document.dispatchEvent(new Event("view"));
}

addEventListener("popstate", () => document.dispatchEvent(new Event("view")));

function loadScript(src) {
  return new Promise((onload, onerror) => document.head.append(element("script", { src, async: false, onload, onerror })));
}

// With one machine, index.html is its page. Its address names the machine, so that a link to it still
// leads there once the site has more.
function keepToMachine() {
  const wanted = viewed("machine") || viewed("on") || SITE.machine;
  if (wanted === SITE.machine) {
    const atHome = !wanted || location.pathname.endsWith(`/${MACHINE_PAGES.get(wanted)}`);
    go({ machine: atHome ? null : wanted, on: null }, { replace: true });
  } else if (MACHINE_PAGES.has(wanted)) {
    location.replace(MACHINE_PAGES.get(wanted) + queryWith({ machine: null, on: null }) + location.hash);
  } else {
    const textContent = `This site has no machine ${wanted}.`;
    Object.assign(document.getElementById("lost"), { hidden: false, textContent });
  }
}

// Charts arrive late and push down what lies below them, so a section that was asked for is held in
// place until the reader takes over.
function holdAnchor() {
  let held = performance.getEntriesByType("navigation")[0]?.type === "navigate";
  const target = () => document.getElementById(location.hash.slice(1));
  new ResizeObserver(() => held && target()?.scrollIntoView()).observe(document.body);
  addEventListener("hashchange", () => (held = true));
  for (const type of ["wheel", "touchstart", "keydown", "pointerdown", "input"]) {
    addEventListener(type, () => (held = false), { passive: true, capture: true });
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
  document.dispatchEvent(new Event("view"));
}

// A site that nobody rebuilds would otherwise look as fresh as on its last night.
forAll(".age", (tag) => {
  const days = Math.floor((Date.now() - Date.parse(tag.previousElementSibling.dateTime)) / 864e5);
  Object.assign(tag, { hidden: !(days >= 2), textContent: `${days} days ago` });
});
document.getElementById("theme").addEventListener("click", () => setTheme(isDark() ? "light" : "dark"));
darkSystem.addEventListener("change", () => setTheme());
keepToMachine();
setTheme();
