// The filters, and starting up a machine's page.
"use strict";

const FILTERS = ["op", "dtype", "show", "text"];
const filters = document.getElementById("filters");
const searched = (c) => `${c.op} ${c.kernel} ${c.dtype} ${c.shape} ${c.kernel_version ?? ""} ${c.kernel === "torch" ? "stock" : ""}`;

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
      words.every((word) => searched(c).toLowerCase().includes(word)),
  );
}

function showFilters() {
  for (const key of FILTERS) {
    const [field, value] = [filters.elements[key], viewed(key)];
    if (field.value !== value) field.value = value;
    // Another machine's op may be missing here. The menu still says what is being asked for.
    if (field.selectedIndex < 0) field.add(new Option(value, value, false, true));
  }
  const cases = chosenCases();
  const chosen = new Set(cases.map((c) => String(c.number)));
  forAll(".family [data-case]", (part) => (part.hidden = !chosen.has(part.dataset.case)));
  forAll(".grid tbody, .grid, .family", (part) => {
    part.hidden = !part.querySelector("[data-case]:not([hidden])");
  });
  // Not when only a dialog opens, which must find its button still there to give the focus back.
  const key = JSON.stringify(FILTERS.map(viewed));
  if (key !== filters.dataset.shown) showTrust(cases);
  filters.dataset.shown = key;
  cueScrolling();
  document.getElementById("count").value = `${chosen.size} of ${CASES.length} case${CASES.length === 1 ? "" : "s"}`;
  forAll("#machines a.machine", (link) => {
    link.search = queryWith({ ...NO_CASE, machine: null });
    link.hash = location.hash;
  });
}

// A table that is wider than its place says so.
function cueScrolling() {
  const wider = [...document.querySelectorAll(".scroll")].map((box) => [box, box.scrollWidth > box.clientWidth + 1]);
  for (const [box, overflows] of wider) box.classList.toggle("overflows", overflows);
}

// The charts' scripts are megabytes, so the first screen is painted before they are asked for.
async function loadCharts() {
  try {
    await Promise.all(SITE.charts.map(loadScript));
    await startCharts();
  } catch {
    const textContent = "The charts' scripts did not load. The site may have been rebuilt or copied in part: reload the page.";
    forAll(".charts", (holder) => holder.replaceChildren(element("p", { className: "notice", textContent })));
    forAll(".pickers", (menus) => (menus.hidden = true));
    document.body.ariaBusy = "false";
  }
}

filters.addEventListener("submit", (event) => event.preventDefault());
filters.addEventListener("input", ({ target: { name, value } }) => {
  // Back undoes a whole search, not one letter of it.
  go({ [name]: value }, { replace: name === "text" && Boolean(viewed("text") && value) });
});
document.addEventListener("view", showFilters);
addEventListener("resize", cueScrolling);
addEventListener("load", () => setTimeout(loadCharts, 50));
holdAnchor();
document.dispatchEvent(new Event("view"));
