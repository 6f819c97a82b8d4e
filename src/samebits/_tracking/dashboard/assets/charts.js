// The three sections of charts.
"use strict";

const EVERY_PHASE = "every phase";
const DTYPES = distinct(CASES.map((c) => c.dtype));
const groupName = (c) => `${c.op} · ${c.dtype} · ${c.shape}`;

function drawPrice(cases) {
  const compared = cases.filter((c) => c.drift !== null);
  const phases = compared.flatMap((c) => c.timings.filter((t) => t.speed).map((t) => t.phase));
  const phase = offer(document.getElementById("phase"), [EVERY_PHASE, ...distinct(phases)]);
  const points = compared.flatMap((c) => {
    const timings = c.timings.filter((t) => t.speed && [EVERY_PHASE, t.phase].includes(phase));
    const logs = timings.reduce((sum, timing) => sum + Math.log(timing.speed), 0);
    return timings.length ? [{ ...c, speed: Math.exp(logs / timings.length) }] : [];
  });
  const symbol = (dtype) => DTYPES.indexOf(dtype) % SYMBOLS.length;
  document.getElementById("dtype-key").textContent = distinct(points.map((p) => p.dtype))
    .map((dtype) => `${SYMBOL_GLYPHS[symbol(dtype)]} ${dtype}`)
    .join("\u2003");

  const outline = (point) => (point.state === "same" ? 0 : 2);

  // The ops share their axes, so that they can be compared at a glance.
  const scale = scaleWithZero(points.map((p) => p.drift), "max logit drift");
  const speeds = [1, ...points.map((p) => p.speed)].map(Math.log10);
  const range = [Math.min(...speeds, -0.3) - 0.12, Math.max(...speeds) + 0.15];
  const digits = range[1] - range[0] > 2.5 ? [1] : [1, 2, 5];
  const ticks = [-4, -3, -2, -1, 0, 1, 2].flatMap((power) => digits.map((d) => d * 10 ** power));
  const charts = [...Map.groupBy(points, (p) => p.op)].map(([op, own]) => ({
    title: op,
    chart: {
      height: 280,
      traces: [...Map.groupBy(own, (p) => p.kernel).values()].map((ones) => {
        const style = kernelStyle(ones[0]);
        const symbols = ones.map((p) => SYMBOLS[symbol(p.dtype)] + (p.state === "same" ? "" : "-open"));
        return {
          ...style,
          mode: "markers",
          marker: { ...style.marker, size: 11, symbol: symbols, line: { width: ones.map(outline) } },
          x: ones.map((p) => p.speed),
          y: ones.map((p) => scale.place(p.drift)),
          cases: ones.map((p) => p.number),
          text: ones.map(
            (p) =>
              `${asText(`${p.kernel}, ${p.dtype}`)}<br>${asText(p.shape)}<br>` +
              `drift ${figure(p.drift)} at ${figure(p.speed)}× torch's speed<br>` +
              asText(p.differs.length ? `differs in ${p.differs.join(", ")}` : p.state),
          ),
        };
      }),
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

// The cases that a section's menu picks: one op, dtype and shape.
function pickGroup(section, cases) {
  const groups = Map.groupBy(cases, groupName);
  const news = cases.find((c) => c.changed);
  const name = offer(section.querySelector(".group"), [...groups.keys()], news && groupName(news));
  return groups.get(name) ?? [];
}

// A real model is timed on each path at one size, so there is no curve to draw.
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
  const group = pickGroup(section, cases.filter((c) => c.timings.length));
  if (group[0]?.op === "model") return showCharts(section, [pathChart(group)]);
  // To an op on rows, decode, verify and prefill are only three sizes of one call.
  const curveOf = (t) => (/ M=\d+$/.test(t.label) ? "decode, verify and prefill" : t.phase);
  const sizeNames = { M: "rows", B: "requests", L: "tokens" };
  const curves = Map.groupBy(group.flatMap((c) => c.timings), curveOf);
  const curveChart = (title, [curve, timings], key, unit) => ({
    title,
    chart: {
      traces: group.map((c) => {
        const own = c.timings.filter((t) => curveOf(t) === curve).sort((a, b) => a.size - b.size);
        return {
          ...kernelStyle(c),
          mode: "lines+markers",
          x: own.map((t) => t.size),
          y: own.map((t) => t[key]),
          cases: own.map(() => c.number),
          text: own.map((t) => asText(`${c.kernel}, ${t.label}: ${figure(t[key] ?? NaN)} ${unit}`)),
        };
      }),
      xaxis: {
        title: { text: sizeNames[timings[0].label.match(/ ([MBL])=\d+$/)?.[1]] ?? "batch size" },
        type: "log",
        tickvals: distinct(timings.map((t) => t.size)),
      },
      yaxis: { title: { text: asText(unit) }, rangemode: "tozero" },
    },
  });
  const charts = [...curves].map((one) => curveChart(one[0], one, "throughput", one[1][0].unit));
  const [first] = curves;
  if (first?.[1].some((timing) => timing.speed)) {
    charts.push(curveChart(`${first[0]}, against torch`, first, "speed", "× torch's speed"));
  }
  return showCharts(section, charts, "No chosen case was timed.");
}

// A dashed line at each run whose environment changed. The latest few are named in place.
function environmentMarks(place, named) {
  const color = themeColour("quiet");
  const marked = HISTORY.runs
    .map((run, number) => ({ ...run, x: place(number) }))
    .filter((run) => run.changes.length);
  const short = (change) => change.replace(/ \S+ → /, " ");
  return {
    shapes: marked.map(({ x }) => ({
      type: "line",
      line: { color, width: 1, dash: "dash" },
      ...{ x0: x, x1: x, yref: "paper", y0: 0, y1: 1 },
    })),
    annotations: marked.slice(named ? -12 : marked.length).map(({ x, changes }, order) => ({
      text: clipped(short(changes[0])) + (changes.length > 1 ? ` +${changes.length - 1}` : ""),
      hovertext: changes.map(asText).join("<br>"),
      xanchor: x > 0.85 * HISTORY.runs.length - 1 ? "right" : "left",
      ...{ x, yref: "paper", y: 1, yanchor: "bottom", yshift: 14 * (order % 2), showarrow: false },
    })),
  };
}

// Runs are spaced evenly: a few minutes apart or a night, each is one step.
function runAxis(most) {
  const { runs } = HISTORY;
  const step = Math.ceil(runs.length / most);
  const ticks = runs.map((_, number) => number).filter((n) => (runs.length - 1 - n) % step === 0);
  const days = distinct(ticks.map((number) => runs[number].time.slice(0, 10)));
  const [from, to] = days.length === ticks.length ? [0, 10] : [5, 16];
  return {
    range: [-0.5, runs.length - 0.5],
    tickvals: ticks,
    ticktext: ticks.map((number) => runs[number].time.slice(from, to)),
    showgrid: false,
  };
}

const runText = (number) => asText(`${HISTORY.runs[number].id}, ${HISTORY.runs[number].time}`);

function verdictChart(group) {
  const fills = ["failed", "differs-fill", "plain-fill", "same-fill", "line"].map(themeColour);
  const glyphs = ["✕", "≠", "?", "=", "–"];
  const rows = group.map((c) => {
    const { runs, states } = HISTORY.cases[c.number];
    const row = HISTORY.runs.map(() => null);
    runs.forEach((run, place) => (row[run] = states[place]));
    return row;
  });
  const redone = group.flatMap((c, y) => HISTORY.cases[c.number].otherBits.map((x) => ({ x, y })));
  const roomy = HISTORY.runs.length <= 40;
  const wide = innerWidth > 700;
  return {
    height: 90 + 30 * group.length,
    traces: [
      {
        type: "heatmap",
        z: rows,
        ...{ zmin: 0, zmax: fills.length - 1, xgap: roomy ? 2 : 0, ygap: 3, showscale: false },
        colorscale: fills.map((fill, state) => [state / (fills.length - 1), fill]),
        hoverongaps: false,
        text: rows.map((row) => row.map((state) => (state === null ? "" : glyphs[state]))),
        texttemplate: roomy ? "%{text}" : "",
        textfont: { size: 14 },
        hovertext: rows.map((row) => row.map((s, run) => `${HISTORY.states[s]}<br>${runText(run)}`)),
      },
      {
        mode: "markers",
        marker: { symbol: "diamond", size: 8, color: themeColour("text") },
        x: redone.map(({ x }) => x - 0.5),
        y: redone.map(({ y }) => y),
        text: redone.map(({ x }) => `new output digest<br>${runText(x)}`),
      },
    ],
    showlegend: false,
    margin: { l: 52, r: 14, t: 36, b: 30 },
    xaxis: runAxis(wide ? 8 : 3),
    yaxis: {
      range: [group.length - 0.5, -0.5],
      tickvals: group.map((_, row) => row),
      ticktext: group.map((c) => `${clipped(c.kernel)} `),
      showgrid: false,
    },
    ...environmentMarks((number) => number - 0.5, true),
  };
}

function trendChart(group, column, yaxis, place = (value) => value) {
  const traces = group.map((c) => {
    const past = HISTORY.cases[c.number];
    const values = column(past) ?? [];
    return {
      ...kernelStyle(c),
      mode: past.runs.length > 40 ? "lines" : "lines+markers",
      x: past.runs,
      y: values.map(place),
      text: values.map((value, at) =>
        value === null ? "" : `${asText(c.kernel)}: ${figure(value)}<br>${runText(past.runs[at])}`,
      ),
    };
  });
  const measured = traces.filter((trace) => trace.y.some((value) => value !== null));
  const marks = environmentMarks((number) => number - 0.5, false);
  return { traces: measured, xaxis: runAxis(3), yaxis, ...marks };
}

function drawHistory(cases) {
  const section = document.getElementById("history");
  const group = pickGroup(section, cases);
  const pasts = group.map((c) => HISTORY.cases[c.number]);
  const labels = distinct(pasts.flatMap((past) => past.seconds.map(([label]) => label)));
  const label = offer(document.getElementById("workload"), labels);
  const seconds = (past) => past.seconds.find(([name]) => name === label)?.[1];
  const timeAxis = { type: "log", tickformat: "~s", ticksuffix: "s" };
  const withZero = (key) => {
    const scale = scaleWithZero(pasts.flatMap((past) => past[key]), "");
    return trendChart(group, (past) => past[key], scale.axis, scale.place);
  };
  const verdicts = "Verdicts, run by run (◆ a new output digest)";
  const charts = [
    { title: verdicts, whole: true, chart: verdictChart(group) },
    { title: `Time of ${label}`, chart: trendChart(group, seconds, timeAxis) },
    { title: "Max logit drift", chart: withZero("drift") },
    { title: "Error against fp64", chart: withZero("error") },
  ].filter(({ chart }) => group.length && chart.traces.length);
  return showCharts(section, charts, "No case matches the filters.");
}

const SECTIONS = { price: drawPrice, throughput: drawThroughput, history: drawHistory };
let drawing = 0;

async function draw(ids) {
  drawing += 1;
  document.body.ariaBusy = "true";
  await Promise.all(ids.map((id) => SECTIONS[id](chosenCases())));
  drawing -= 1;
  document.body.ariaBusy = String(drawing > 0);
}

for (const id of Object.keys(SECTIONS)) {
  document.querySelector(`#${id} .pickers`).addEventListener("input", () => draw([id]));
}
document.addEventListener("redraw", () => draw(Object.keys(SECTIONS)));
draw(Object.keys(SECTIONS));
