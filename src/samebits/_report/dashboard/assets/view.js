// The address holds the whole view. Every control changes the address, and the page follows it, so
// a reload, a link and the Back button all show what the address says.
"use strict";

const SITE = JSON.parse(document.getElementById("site").textContent);
const CASES = SITE.cases.map((item, number) => ({ ...item, number }));
const MACHINE_PAGES = new Map(SITE.machines);
const NO_CASE = { case: null, run: null, on: null, check: null };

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

function loadScript(name) {
  return new Promise((onload, onerror) => {
    const script = document.createElement("script");
    const source = { src: `samebits/${name}.js`, async: false };
    document.head.append(Object.assign(script, source, { onload, onerror }));
  });
}

// index.html is a copy of one machine's page. Its address names that machine, and keeps to it.
function keepToMachine() {
  const wanted = viewed("machine") || SITE.machine;
  if (wanted === SITE.machine) {
    const own = location.pathname.endsWith(`/${MACHINE_PAGES.get(wanted)}.html`);
    go({ machine: own ? null : wanted }, { replace: true });
  } else if (MACHINE_PAGES.has(wanted)) {
    location.replace(`${MACHINE_PAGES.get(wanted)}.html${queryWith({ machine: null })}${location.hash}`);
  } else {
    const textContent = `This site has no machine ${wanted}. This page is ${SITE.machine}'s.`;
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
