// What every chart shares: colours, axes, and the way to Plotly.
"use strict";

// Okabe and Ito's palette for colour-blind readers. Marker shapes and dashes repeat the distinction.
const PALETTE = ["#e69f00", "#1f87c9", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8c8c8c"];
const DASHES = ["solid", "dash", "dot", "dashdot"];
const SYMBOLS = ["circle", "diamond", "square", "triangle-up", "cross", "star", "x"];
const SYMBOL_GLYPHS = ["●", "◆", "■", "▲", "✚", "★", "✖"];

const distinct = (values) => [...new Set(values)];

// Plotly reads tags in any text that it shows.
const asText = (text) => text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);

const clipped = (text) => asText(text.length > 30 ? `…${text.slice(-29)}` : text);

function figure(value) {
  return value !== 0 && Math.abs(value) < 0.001
    ? value.toExponential(1)
    : String(Number(value.toPrecision(3)));
}

// A kernel keeps its look in every chart of its op, whatever the filters hide.
function kernelStyle({ op, kernel }) {
  const others = CASES.filter((c) => c.op === op).map((c) => c.kernel);
  const place = distinct(["torch", "portable", "triton", ...others]).indexOf(kernel);
  const color = PALETTE[place % PALETTE.length];
  return {
    name: clipped(kernel),
    line: { color, width: 2, dash: DASHES[Math.floor(place / PALETTE.length) % DASHES.length] },
    marker: { color, size: 7, symbol: SYMBOLS[place % SYMBOLS.length] },
  };
}

function themeColour(name) {
  const probe = document.body.appendChild(document.createElement("i"));
  probe.style.color = `var(--${name})`;
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

// A log scale with a place for exact zero at its foot, since zero is what an invariant kernel gives.
function scaleWithZero(values, title) {
  const powers = values.filter((value) => value > 0).map(Math.log10);
  const low = Math.floor(powers.reduce((a, b) => Math.min(a, b), powers[0] ?? -1));
  const high = Math.max(low + 1, Math.ceil(powers.reduce((a, b) => Math.max(a, b), low)));
  const step = Math.ceil((high - low) / 5);
  const ticks = [];
  for (let power = high; power > low - step; power -= step) ticks.push(power);
  const zero = ticks.at(-1) - step;
  return {
    place: (value) => (value === null ? null : value > 0 ? Math.log10(value) : zero),
    axis: {
      title: { text: title },
      range: [zero - 0.5 * step, high + 0.3 * step],
      tickvals: [zero, ...ticks],
      ticktext: ["0", ...ticks.map((power) => (power < -2 ? `1e${power}` : figure(10 ** power)))],
    },
  };
}

function plot(element, { traces, height = 300, xaxis, yaxis, ...layout }) {
  const [quiet, line] = ["quiet", "line"].map(themeColour);
  const axis = { gridcolor: line, linecolor: line, zeroline: false, automargin: true };
  const { fontFamily } = getComputedStyle(document.body);
  return Plotly.newPlot(
    element,
    traces.map((trace) => ({ hoverinfo: "text", ...trace })),
    {
      height: height + (traces.length > 6 ? 8 * traces.length : 0),
      margin: { l: 52, r: 14, t: 26, b: 40 },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { family: fontFamily, size: 12, color: quiet },
      hovermode: "closest",
      showlegend: true,
      legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
      xaxis: { ...axis, ...xaxis },
      yaxis: { ...axis, ...yaxis },
      ...layout,
    },
    { responsive: true, displayModeBar: false },
  );
}

// Fills a section with charts one at a time, so that the page keeps answering meanwhile.
async function showCharts(section, charts, whenEmpty) {
  const holder = section.querySelector(".charts");
  holder.querySelectorAll(".js-plotly-plot").forEach((element) => Plotly.purge(element));
  holder.replaceChildren();
  const add = (parent, tag, properties) =>
    parent.appendChild(Object.assign(document.createElement(tag), properties));
  if (!charts.length) add(holder, "p", { className: "empty", textContent: whenEmpty });
  const elements = charts.map(({ title, whole, chart }) => {
    const card = add(holder, "div", { className: whole ? "card whole" : "card" });
    add(card, "h3", { textContent: title });
    return add(card, "div", { style: `min-height: ${chart.height ?? 300}px` });
  });
  for (const [place, element] of elements.entries()) {
    await new Promise((resolve) => setTimeout(resolve));
    if (!element.isConnected) return; // a later redraw has taken over
    await plot(element, charts[place].chart);
    element.on?.("plotly_click", ({ points: [point] }) => {
      if (point.data.cases) openCase(point.data.cases[point.pointIndex]);
    });
  }
}

// Sets a menu's choices, keeping the chosen one if it is still there, and returns that.
function offer(select, choices, otherwise = choices[0]) {
  const chosen = choices.includes(select.value) ? select.value : otherwise;
  select.replaceChildren(...choices.map((choice) => new Option(choice, choice)));
  select.value = chosen;
  select.parentElement.hidden = !choices.length;
  return chosen;
}
