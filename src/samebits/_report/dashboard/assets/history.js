// The charts of a group of cases over their runs.
"use strict";

// The runs that measured any of the cases, spaced evenly: minutes apart or a night, each is one step.
function timeAxisOf(group) {
  const numbers = distinct(group.flatMap((c) => HISTORY.cases[c.number].runs)).sort((a, b) => a - b);
  const places = new Map(numbers.map((number, x) => [number, x]));
  const runs = numbers.map((number, x) => ({ ...HISTORY.runs[number], x }));
  return { runs, x: (number) => places.get(number), text: (x) => asText(`${runs[x].id}, ${runs[x].time}`) };
}

function runTicks({ runs }, most) {
  const ticks = spaced(runs, runs.length / most, ({ x }) => x);
  const days = distinct(ticks.map(({ time }) => time.slice(0, 10)));
  const [from, to] = days.length === ticks.length ? [0, 10] : [5, 16];
  return {
    range: [-0.5, runs.length - 0.5],
    tickvals: ticks.map(({ x }) => x),
    ticktext: ticks.map(({ time }) => time.slice(from, to)),
    showgrid: false,
  };
}

// A dashed line before each run whose environment changed. Up to `named` of them get a label.
function environmentMarks({ runs }, named) {
  const marked = runs.filter((run) => run.changes.length).map((run) => ({ ...run, x: run.x - 0.5 }));
  return {
    shapes: marked.map(({ x }) => ({
      type: "line",
      line: { color: themeColour("quiet"), width: 1, dash: "dash" },
      ...{ x0: x, x1: x, yref: "paper", y0: 0, y1: 1 },
    })),
    annotations: (named ? spaced(marked, runs.length / named, ({ x }) => x) : []).map(({ x, changes }) => ({
      text: clipped(changes[0].brief, 20) + (changes.length > 1 ? ` +${changes.length - 1}` : ""),
      hovertext: changes.map(({ text }) => asText(text)).join("<br>"),
      ...{ x, xanchor: "center", yref: "paper", y: 1, yanchor: "bottom", showarrow: false },
    })),
  };
}

function verdictChart(group, time) {
  const fills = ["failed", "differs-fill", "plain-fill", "same-fill", "same-fill", "line"].map(themeColour);
  const glyphs = ["✕", "≠", "?", "(=)", "=", "–"];
  const rows = group.map((c) => {
    const { runs, states } = HISTORY.cases[c.number];
    const row = time.runs.map(() => null);
    runs.forEach((run, place) => (row[time.x(run)] = states[place]));
    return row;
  });
  const marks = group.flatMap(({ number }, y) =>
    HISTORY.cases[number].changes.map((change) => ({ ...change, number, x: time.x(change.x), y })),
  );
  const roomy = time.runs.length <= (isNarrow() ? 6 : 30);
  const outline = { width: 1, color: themeColour("card") };
  return {
    height: 64 + 32 * group.length,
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
        hovertext: rows.map((row) => row.map((s, x) => `${STATE_WORDS[HISTORY.states[s]]}<br>${time.text(x)}`)),
      },
      {
        mode: "markers",
        marker: {
          symbol: marks.map(({ kind }) => (kind === "digest" ? "diamond" : "triangle-down")),
          ...{ size: 12, color: themeColour("text"), line: outline },
        },
        x: marks.map(({ x }) => x - (roomy ? 0.3 : 0)),
        y: marks.map(({ y }) => y),
        cases: marks.map(({ number }) => number),
        views: marks.map(({ view }) => view),
        text: marks.map(({ x, topic }) => `${topic}<br>${time.text(x)}`),
      },
    ],
    showlegend: false,
    margin: { l: 52, r: 44, t: 24, b: 30 },
    xaxis: runTicks(time, isNarrow() ? 2 : Math.floor(innerWidth / 180)),
    yaxis: {
      range: [group.length - 0.5, -0.5],
      tickvals: group.map((_, row) => row),
      ticktext: group.map((c) => `${clipped(c.kernel, isNarrow() ? 14 : 30)} `),
      showgrid: false,
    },
    ...environmentMarks(time, isNarrow() ? 1 : Math.floor(innerWidth / 240)),
  };
}

function trendChart(group, time, column, yaxis, place = (value) => value) {
  const traces = group.map((c) => {
    const past = HISTORY.cases[c.number];
    const [x, values] = [past.runs.map(time.x), column(past) ?? []];
    return {
      ...kernelStyle(c),
      mode: x.length > 40 ? "lines" : "lines+markers",
      x,
      y: values.map(place),
      text: values.map((value, at) =>
        value === null ? "" : `${asText(c.kernel)}: ${figure(value)}<br>${time.text(x[at])}`,
      ),
    };
  });
  const measured = traces.filter((trace) => trace.y.some((value) => value !== null));
  const margin = { l: 52, r: 34, t: 10, b: 44 }; // room for the last date
  return { traces: measured, xaxis: runTicks(time, 3), yaxis, margin, ...environmentMarks(time, 0) };
}

// It spans a factor of 3 at least, so that a steady time looks steady and its labels differ.
function timeScale(seconds) {
  const powers = seconds.filter((value) => value > 0).map(Math.log10);
  const [low, high] = [Math.min(...powers), Math.max(...powers)];
  const margin = Math.max(0.08 * (high - low), (0.5 - (high - low)) / 2);
  const digits = high - low > 2 ? [1] : high - low > 0.7 ? [1, 2, 5] : [1, 1.5, 2, 3, 5, 7];
  const tickvals = Array.from({ length: 11 }, (_, n) => digits.map((d) => d * 10 ** (n - 7))).flat();
  const text = (s) => (s < 1e-3 ? `${figure(s * 1e6)} µs` : s < 1 ? `${figure(s * 1e3)} ms` : `${figure(s)} s`);
  return { type: "log", range: [low - margin, high + margin], tickvals, ticktext: tickvals.map(text) };
}

function drawHistory(cases) {
  const group = pickGroup("history", cases);
  const time = timeAxisOf(group);
  const pasts = group.map((c) => HISTORY.cases[c.number]);
  const label = offer("workload", distinct(pasts.flatMap((past) => past.seconds.map(([name]) => name))));
  const seconds = (past) => past.seconds.find(([name]) => name === label)?.[1];
  const secondsAxis = timeScale(pasts.flatMap((past) => seconds(past) ?? []));
  const withZero = (key) => {
    const scale = scaleWithZero(pasts.flatMap((past) => past[key]), "");
    return trendChart(group, time, (past) => past[key], scale.axis, scale.place);
  };
  const charts = [
    { title: "Verdicts, run by run", whole: true, chart: verdictChart(group, time) },
    { title: `Time of ${label}`, chart: trendChart(group, time, seconds, secondsAxis) },
    { title: `Max ${group[0]?.op === "server" ? "logprob" : "logit"} drift`, chart: withZero("drift") },
    { title: `Error against ${group[0]?.oracle}`, chart: withZero("error") },
  ].filter(({ chart }) => group.length && chart.traces.length);
  return showCharts(document.getElementById("history"), charts, "No case matches the filters.");
}
