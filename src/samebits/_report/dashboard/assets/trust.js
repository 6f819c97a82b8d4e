// Which kernels can be trusted: a square for each case that the filters let through.
"use strict";

const GLYPHS = { failed: "✕", differs: "≠", partial: "?", narrow: "=", same: "=", skipped: "–" };
const STATE_WORDS = { failed: "failed", differs: "differs", partial: "too little was tried", narrow: "same, but only some checks ran", same: "same bits", skipped: "skipped" };
const DTYPE_ORDER = ["fp32", "fp16", "bf16", "fp8"];
const LAST_DAY = CASES.map((c) => c.day).sort().at(-1);
// A kernel's verdict over its cases. The table's rows and the sentence above it come in this order.
const VERDICTS = {
  same: (names, whole) => `${names} gave the same bits in ${whole ? "every check" : "all that was tried"}.`,
  failed: (names) => `${names} failed.`,
  narrow: (names) => `${names} gave the same bits in the checks that ran, but some did not run.`,
  mostly: (names) => `${names} gave the same bits wherever enough was tried.`,
  partial: (names) => `Too little was tried to tell for ${names}.`,
  absent: (names) => `The last run has no record of ${names}.`,
  differs: (names) => `Bits differ for ${names}.`,
  skipped: (names) => `Every case of ${names} was skipped.`,
};

function some(names) {
  const shown = names.length > 8 ? [...names.slice(0, 7), `${names.length - 7} more`] : names;
  return shown.length > 1 ? `${shown.slice(0, -1).join(", ")} and ${shown.at(-1)}` : shown[0];
}

const agreed = (c) => c.state === "same" || c.state === "narrow";

function verdictOf(cases) {
  const count = (state) => cases.filter((c) => c.state === state).length;
  if (count("failed")) return "failed";
  if (count("differs")) return "differs";
  const same = cases.filter(agreed);
  if (!same.length) return count("partial") ? "partial" : "skipped";
  if (same.every((c) => c.absence)) return "absent";
  if (count("partial") || count("skipped") >= same.length) return "mostly";
  return count("narrow") ? "narrow" : "same";
}

// A long name breaks after its punctuation, rather than in the middle of a word.
const breakable = (text) => text.split(/(?<=[._:/])(?=[a-z])/).flatMap((part) => [part, element("wbr", {})]);

// The slowest and the fastest case. An average over unlike ops and shapes would describe none of them.
function speedRange(cases) {
  const speeds = cases.map((c) => c.speed).filter(Boolean);
  if (!speeds.length) return cases.some((c) => c.timings.some((t) => t.disturbed)) ? "machine busy" : "not timed";
  const ends = [Math.min(...speeds), Math.max(...speeds)].map((speed) => speed.toPrecision(speed < 100 ? 2 : 4));
  return `${distinct(ends).join(" to ")}×`;
}

// How far the agreement goes, from the case that was tried least to the one that was tried most.
function reachOf(cases) {
  const sizes = cases.filter(agreed).flatMap((c) => Object.entries(c.largest));
  const ranges = [...Map.groupBy(sizes, ([what]) => what)].map(([what, pairs]) => {
    const ends = [Math.min, Math.max].map((end) => end(...pairs.map(([, size]) => size)).toLocaleString("en"));
    return `${what} ≤ ${distinct(ends).join(" to ")}`;
  });
  return ranges.length ? `The same bits were seen for ${ranges.join(", ")}.` : "";
}

const caseWords = (c) => `${c.op} ${c.dtype}, ${c.shape}`;

function square(c) {
  const details = [STATE_WORDS[c.state], agreed(c) && c.reach && `for ${c.reach}`, c.omissions, c.absence, `measured ${c.day}`];
  const title = `${c.kernel}, ${caseWords(c)}: ${details.filter(Boolean).join("; ")}`;
  const className = `cell ${c.state}${c.absence ? " absent" : ""}`;
  return withData(element("button", { className, title, ariaLabel: title }, GLYPHS[c.state]), { case: c.number });
}

function kernelRow({ cases, control }, columns) {
  const [first] = cases;
  const name = first.bare_kernel;
  const versions = distinct(cases.map((c) => c.kernel_version?.replace(`${name.split("-")[0]} `, "")).filter(Boolean));
  const [oldest] = cases.map((c) => c.day).sort();
  const notes = [
    first.emulated && element("small", { className: "tag", title: `Emulated ${first.emulated}: no GPU ran` }, "emulated"),
    ...[control && "control", ...versions, oldest < LAST_DAY && `from ${oldest}`].map((note) => note && element("small", {}, note)),
  ];
  const cells = columns.map(([op, dtypes]) => {
    const slots = dtypes.map(([dtype, shapes]) => {
      const byShape = new Map(cases.filter((c) => c.op === op && c.dtype === dtype).map((c) => [c.shape, square(c)]));
      const squares = byShape.size ? shapes.map((shape) => byShape.get(shape) ?? element("i", {})) : [];
      return withData(element("span", {}, ...squares), { dtype });
    });
    return withData(element("td", { className: "op" }, element("div", { className: "slots" }, ...slots)), { op });
  });
  return element(
    "tr",
    {},
    element("th", { scope: "row" }, ...breakable(name), ...notes.filter(Boolean).flatMap((note) => [" ", note])),
    ...cells,
    element("td", { className: "tally" }, `${cases.filter(agreed).length} of ${cases.length}`),
    element("td", { className: "figure" }, speedRange(cases)),
  );
}

// Lists the cases in which something was left out, each with the reason.
function showThin(cases, nameOf) {
  const thin = cases.filter((c) => c.absence || c.state === "partial" || (c.omissions && ["same", "narrow", "skipped"].includes(c.state)));
  thin.sort((a, b) => (b.state === "partial") - (a.state === "partial"));
  const entry = (c) => {
    const name = withData(element("button", { className: "link" }, element("b", {}, nameOf(c)), ` ${caseWords(c)}`), { case: c.number });
    const why = [c.state === "skipped" && "skipped", c.omissions, c.absence].filter(Boolean).join("; ");
    return element("li", {}, element("b", { className: `chip ${c.state}` }, GLYPHS[c.state]), " ", name, element("small", {}, why));
  };
  const [first, rest] = document.querySelectorAll("#thin ul");
  first.replaceChildren(...thin.slice(0, 6).map(entry));
  rest.replaceChildren(...thin.slice(6).map(entry));
  Object.assign(rest.previousElementSibling, { textContent: `${thin.length - 6} more` }).parentElement.hidden = thin.length <= 6;
  document.getElementById("thin").hidden = !thin.length;
}

function showTrust(cases) {
  const order = Object.keys(VERDICTS);
  const rows = [...Map.groupBy(cases, (c) => c.kernel)]
    .map(([kernel, cases]) => ({ kernel, cases, verdict: verdictOf(cases), control: cases.some((c) => c.control) }))
    .sort((a, b) => a.control - b.control || order.indexOf(a.verdict) - order.indexOf(b.verdict) || a.kernel.localeCompare(b.kernel));
  const groups = Map.groupBy(rows.filter((row) => !row.control), (row) => row.verdict);
  const whole = groups.get("same")?.every((row) => row.cases.every((c) => !c.omissions && !c.absence));
  const [gpu, ...others] = distinct(cases.map((c) => c.emulated));
  const allEmulated = gpu && !others.length;
  const nameOf = (c) => (allEmulated ? c.bare_kernel : c.kernel);
  const sentences = [...groups].map(([verdict, group]) => VERDICTS[verdict](some(group.map((row) => nameOf(row.cases[0]))), whole));
  if (!["same", "narrow", "mostly", "partial", "absent"].some((verdict) => groups.has(verdict))) {
    sentences.unshift(cases.length ? "No kernel gave the same bits in all its cases." : "No case matches the filters.");
  }
  if (allEmulated) sentences.unshift(`On an emulated ${gpu}:`);
  // With the verdict filter on, the rows hold only some of a kernel's cases, and prove nothing about it.
  const answer = viewed("show") && cases.length ? `${cases.length} of ${CASES.length} cases have this verdict.` : sentences.join(" ");
  document.querySelector("#trust .answer").replaceChildren(...breakable(answer));

  const place = ([dtype]) => DTYPE_ORDER.indexOf(dtype);
  const shapesOf = (group) => distinct(group.map((c) => c.shape)).sort();
  const dtypesOf = (group) => [...Map.groupBy(group, (c) => c.dtype)].map(([dtype, alike]) => [dtype, shapesOf(alike)]);
  const columns = [...Map.groupBy(cases, (c) => c.op)].map(([op, group]) => [op, dtypesOf(group).sort((a, b) => place(a) - place(b))]);
  const heading = ([op, dtypes]) =>
    element("th", { className: "op" }, op, element("div", { className: "slots" }, ...dtypes.map(([dtype]) => element("small", {}, dtype))));
  const speed = element("th", { className: "figure" }, "speed vs torch", element("small", {}, "worst to best"));
  const same = element("th", { className: "tally" }, "same", element("small", {}, "cases"));
  const head = element("tr", {}, element("th", {}, "kernel"), ...columns.map(heading), same, speed);
  const table = document.querySelector("#trust table");
  table.replaceChildren(element("thead", {}, head), element("tbody", {}, ...rows.map((row) => kernelRow(row, columns))));
  table.hidden = !cases.length;
  const shapes = columns.flatMap(([op, dtypes]) => dtypes.map(([dtype, names]) => ({ op, dtype, names })));
  table.style.setProperty("--shapes", Math.min(3, Math.max(...shapes.map(({ names }) => names.length))));
  const lists = [...Map.groupBy(shapes, ({ op, names }) => `${op} ${names}`).values()].flatMap((alike) => [
    element("dt", {}, `${alike[0].op} ${alike.map(({ dtype }) => dtype).join(", ")}`),
    element("dd", {}, ...alike[0].names.flatMap((name) => [element("span", { className: "tag" }, name), " "])),
  ]);
  document.querySelector("#shapes dl").replaceChildren(...lists);
  document.getElementById("reach").textContent = reachOf(cases);
  showThin(cases, nameOf);
}
