// The charts of price and throughput, and the redrawing of every section.
"use strict";

const EVERY_PHASE = "every phase";
const MOST_CHARTS = 15;

function drawPrice(cases) {
  const compared = cases.filter((c) => c.drift !== null && c.speed);
  const dtypes = distinct(compared.map((c) => c.dtype));
  const dtype = offer("price", dtypes, dtypes.find((name) => name === "bf16"));
  // An op that lacks the chosen dtype shows another, and its title says which.
  const shown = [...Map.groupBy(compared, (c) => c.op).values()].flatMap((group) => {
    const byDtype = Map.groupBy(group, (c) => c.dtype);
    return byDtype.get(dtype) ?? byDtype.get(group[0].dtype);
  });
  const phases = distinct(shown.flatMap((c) => c.timings.filter((t) => t.speed).map((t) => t.phase)));
  const phase = offer("phase", phases.length ? [EVERY_PHASE, ...phases] : []);
  const points = shown.flatMap((c) => {
    const timings = c.timings.filter((t) => t.speed && [EVERY_PHASE, t.phase].includes(phase));
    const logs = timings.reduce((sum, timing) => sum + Math.log(timing.speed), 0);
    return timings.length ? [{ ...c, speed: Math.exp(logs / timings.length) }] : [];
  });

  // The ops share their axes, so that they can be compared at a glance.
  const scale = scaleWithZero(points.map((p) => p.drift), "max logit drift");
  const speeds = [1, ...points.map((p) => p.speed)].map(Math.log10);
  const range = [Math.min(...speeds, -0.3) - 0.12, Math.max(...speeds) + 0.15];
  const digits = range[1] - range[0] > 2 ? [1] : [1, 2, 5];
  const ticks = [-4, -3, -2, -1, 0, 1, 2].flatMap((power) => digits.map((d) => d * 10 ** power));
  const trace = (point) => {
    const { name, marker } = kernelStyle(point);
    const [hollow, thin] = [point.differs.length > 0, point.state === "partial"];
    const verdict = hollow ? `differs in ${point.differs.join(", ")}` : STATE_WORDS[point.state];
    return {
      name,
      mode: "markers+text",
      marker: { ...marker, size: 12, symbol: marker.symbol + (hollow ? "-open" : ""), opacity: thin || point.state === "narrow" ? 0.4 : 1, line: { width: hollow ? 2 : 0 } },
      text: [thin || point.state === "failed" ? GLYPHS[point.state] : ""],
      textposition: "top center",
      x: [point.speed],
      y: [scale.place(point.drift)],
      cases: [point.number],
      hovertext: [[point.kernel, `drift ${figure(point.drift)} at ${figure(point.speed)}× torch's speed`, verdict].map(asText).join("<br>")],
    };
  };
  const groups = [...Map.groupBy(points, (p) => `${p.op} ${p.shape}`).values()];
  const more = document.querySelector("#price .pickers span");
  more.textContent = groups.length > MOST_CHARTS ? `${MOST_CHARTS} of ${groups.length} shapes are drawn. Choose an op or type a shape to see the others.` : "";
  const charts = groups.slice(0, MOST_CHARTS).map((group) => ({
    title: `${group[0].op} · ${group[0].dtype}`,
    subtitle: group[0].shape,
    chart: {
      height: 250,
      traces: group.map(trace),
      xaxis: {
        title: { text: "speed against torch" },
        type: "log",
        range,
        tickvals: ticks,
        ticktext: ticks.map((tick) => `${figure(tick)}×`),
      },
      yaxis: scale.axis,
    },
  }));
  const whenEmpty = "No chosen case has both a logit drift and a speed against torch.";
  return showCharts(document.getElementById("price"), charts, whenEmpty);
}

// A model or a server is timed at one size on each path, so there is no curve to draw.
function pathChart(group) {
  const traces = group.map((c) => {
    const { name, marker } = kernelStyle(c);
    return {
      ...{ name, type: "bar", marker: { color: marker.color } },
      x: c.timings.map((t) => asText(t.label)),
      y: c.timings.map((t) => t.throughput),
      hovertext: c.timings.map((t) => asText(`${c.kernel}: ${figure(t.throughput)} ${t.unit}`)),
    };
  });
  const yaxis = { title: { text: asText(group[0].timings[0].unit) } };
  return { title: "each path", chart: { traces, xaxis: { type: "category" }, yaxis } };
}

function drawThroughput(cases) {
  const section = document.getElementById("throughput");
  const calm = cases.map((c) => ({ ...c, timings: c.timings.filter((t) => !t.disturbed) }));
  const group = pickGroup("throughput", calm.filter((c) => c.timings.length));
  if (["model", "server"].includes(group[0]?.op)) return showCharts(section, [pathChart(group)]);
  // To an op on rows, decode, verify and prefill are only three sizes of one call.
  const curveOf = (t) => (/ M=\d+\b/.test(t.label) ? "decode, verify and prefill" : t.phase);
  const sizeNames = { M: "rows", B: "requests", L: "tokens" };
  const curves = Map.groupBy(group.flatMap((c) => c.timings), curveOf);
  const ticks = (timings) => {
    const sizes = distinct(timings.map((t) => t.size)).sort((a, b) => a - b);
    return spaced(sizes, Math.log(sizes.at(-1) / sizes[0]) / 8, Math.log);
  };
  const curveChart = (title, [curve, timings], key, unit) => ({
    title,
    chart: {
      traces: group.map((c) => {
        const points = c.timings.filter((t) => curveOf(t) === curve).sort((a, b) => a.size - b.size);
        return {
          ...kernelStyle(c),
          mode: "lines+markers",
          x: points.map((t) => t.size),
          y: points.map((t) => t[key]),
          cases: points.map(() => c.number),
          text: points.map((t) => asText(`${c.kernel}, ${t.label}: ${figure(t[key] ?? NaN)} ${unit}`)),
        };
      }),
      xaxis: {
        title: { text: sizeNames[timings[0].label.match(/ ([MBL])=\d+\b/)?.[1]] ?? "batch size" },
        type: "log",
        tickvals: ticks(timings),
      },
      yaxis: { title: { text: asText(unit) }, rangemode: "tozero" },
    },
  });
  const charts = [...curves].map((curve) => curveChart(curve[0], curve, "throughput", curve[1][0].unit));
  const [first] = curves;
  if (first?.[1].some((timing) => timing.speed)) {
    charts.push(curveChart(`${first[0]}, against torch`, first, "speed", "× torch's speed"));
  }
  return showCharts(section, charts, "No chosen case was timed on a quiet machine.");
}

const SECTIONS = { price: drawPrice, throughput: drawThroughput, history: drawHistory };
const drawnFor = new Map();
let drawing = 0;

const menusOf = (id) => [...document.querySelectorAll(`#${id} .pickers select`)];
const choicesIn = (id) => Object.fromEntries(menusOf(id).map(({ name, value }) => [name, value]));

// Redraws only the sections whose view has changed.
async function redraw() {
  const common = [...FILTERS.map(viewed), isDark(), isNarrow()];
  const drawings = Object.entries(SECTIONS).map(([id, draw]) => {
    const key = JSON.stringify([common, menusOf(id).map(({ name }) => viewed(name))]);
    if (drawnFor.get(id) === key) return null;
    drawnFor.set(id, key);
    return draw(chosenCases());
  });
  document.body.ariaBusy = String(++drawing > 0);
  // A link to a section names what it shows, since tomorrow's default may be another case.
  const linked = location.hash.slice(1);
  if (Object.hasOwn(SECTIONS, linked)) {
    const unnamed = Object.entries(choicesIn(linked)).filter(([name]) => !viewed(name));
    if (unnamed.some(([, value]) => value)) go(Object.fromEntries(unnamed), { replace: true });
  }
  await Promise.all(drawings);
  document.body.ariaBusy = String(--drawing > 0);
}

function startCharts() {
  if (!Plotly.newPlot || !HISTORY) throw new Error("a script is damaged");
  for (const id of Object.keys(SECTIONS)) {
    document.querySelector(`#${id} .pickers`).addEventListener("input", () => go(choicesIn(id)));
  }
  document.addEventListener("view", redraw);
  // Only once the size has settled: a screenshot or a print resizes the page for a moment.
  let resizing;
  addEventListener("resize", () => {
    clearTimeout(resizing);
    resizing = setTimeout(() => innerWidth > 100 && redraw(), 300);
  });
  return redraw();
}
