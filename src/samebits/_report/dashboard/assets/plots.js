// What every chart shares: colours, axes, and the way to Plotly.
"use strict";

// Okabe and Ito's palette for colour-blind readers, then six more that read on both themes.
// Marker shapes repeat the distinction.
const PALETTE = [
  ...["#e69f00", "#1f87c9", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8c8c8c"],
  ...["#7b52c7", "#8fae1b", "#c2255c", "#8a5a2b", "#12b5b0", "#4a5fe0"],
];
const SYMBOLS = [
  ...["circle", "diamond", "square", "triangle-up", "cross", "star", "x", "triangle-down"],
  ...["hourglass", "pentagon", "triangle-left", "bowtie", "triangle-right", "diamond-tall"],
  ...["hexagram", "diamond-wide", "star-square", "triangle-ne", "star-triangle-up", "triangle-sw"],
];

// Plotly reads tags in any text that it shows.
const asText = (text) => text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);

const isNarrow = () => innerWidth <= 700;

const clipped = (text, most = 24) => asText(text.length > most ? `…${text.slice(1 - most)}` : text);

function figure(value) {
  return value !== 0 && Math.abs(value) < 0.001
    ? value.toExponential(1)
    : String(Number(value.toPrecision(3)));
}

// A kernel keeps its look in every chart, whatever the filters hide.
function kernelStyle({ kernel }) {
  const place = SITE.kernels.indexOf(kernel);
  const color = PALETTE[place] ?? `hsl(${Math.round(place * 137.5) % 360}, 60%, ${place % 2 ? 40 : 60}%)`;
  return {
    name: clipped(kernel),
    line: { color, width: 2 },
    marker: { color, size: 8, symbol: SYMBOLS[place % SYMBOLS.length] },
  };
}

// Of values in rising order, those whose labels have room: `gap` apart, counting from the last.
function spaced(values, gap, place = (value) => value) {
  const kept = [];
  for (const value of values.toReversed()) {
    if (!kept.length || place(kept[0]) - place(value) >= gap) kept.unshift(value);
  }
  return kept;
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

// The legend lies below the chart, which grows to hold it.
function fullHeight({ traces, height = 280, showlegend = true }, width) {
  const longest = Math.max(...traces.map((trace) => trace.name?.length ?? 0));
  const columns = Math.max(1, Math.floor((width - 20) / (50 + 7 * longest)));
  const legend = showlegend ? 22 * Math.ceil(traces.length / columns) : 0;
  return Math.max(height + legend, 2 * legend + 20); // Plotly scrolls one of over half the height
}

function plot(box, chart) {
  const { traces, xaxis, yaxis, ...layout } = chart;
  const [quiet, line] = ["quiet", "line"].map(themeColour);
  // No zoom: on a phone, a swipe over a chart must scroll the page.
  const axis = { gridcolor: line, linecolor: line, zeroline: false, automargin: true, fixedrange: true };
  const { fontFamily } = getComputedStyle(document.body);
  return Plotly.newPlot(
    box,
    traces.map((trace) => ({ hoverinfo: "text", ...trace })),
    {
      margin: { l: 52, r: 14, t: 10, b: 44 },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { family: fontFamily, size: 12, color: quiet },
      hovermode: "closest",
      dragmode: false,
      showlegend: true,
      legend: { orientation: "h", xref: "container", x: 0, yref: "container", y: 0, yanchor: "bottom" },
      xaxis: { ...axis, ...xaxis },
      yaxis: { ...axis, ...yaxis },
      ...layout,
      height: box.offsetHeight,
    },
    { responsive: true, displayModeBar: false },
  );
}

// Lays out a section's charts at once, and fills them one at a time, so that the page keeps answering.
async function showCharts(section, charts, whenEmpty) {
  const holder = section.querySelector(".charts");
  holder.querySelectorAll(".js-plotly-plot").forEach((box) => Plotly.purge(box));
  holder.style.minHeight = `${holder.offsetHeight}px`; // or the page would jump while it is empty
  holder.replaceChildren();
  if (!charts.length) holder.append(element("p", { className: "empty" }, whenEmpty));
  const boxes = charts.map(({ title, subtitle, whole }) => {
    const box = element("div", {});
    const heading = element("h3", {}, title, element("small", { className: "shape" }, subtitle ?? ""));
    holder.append(element("div", { className: whole ? "card whole" : "card" }, heading, box));
    return box;
  });
  const heights = boxes.map((box, place) => fullHeight(charts[place].chart, box.offsetWidth));
  boxes.forEach((box, place) => (box.style.height = `${heights[place]}px`));
  holder.style.minHeight = "";
  for (const [place, box] of boxes.entries()) {
    await new Promise((resolve) => setTimeout(resolve));
    if (!box.isConnected) return; // a later redraw has taken over
    await plot(box, charts[place].chart);
    box.on?.("plotly_click", ({ points: [{ data, pointIndex }] }) => {
      if (data.cases) openCase(data.cases[pointIndex], data.views?.[pointIndex]);
    });
  }
}

// Fills a menu, and returns the choice that the address holds, if that is still among them.
function offer(name, choices, otherwise = choices[0]) {
  const select = document.querySelector(`.pickers [name=${name}]`);
  const chosen = choices.includes(viewed(name)) ? viewed(name) : otherwise;
  select.replaceChildren(...choices.map((choice) => new Option(choice, choice)));
  select.value = chosen;
  select.parentElement.hidden = !choices.length;
  return chosen;
}

// The cases that a section's menu picks: one op, dtype and shape, and by default one with news.
function pickGroup(name, cases) {
  const groupName = (c) => `${c.op} · ${c.dtype} · ${c.shape}`;
  const groups = Map.groupBy(cases, groupName);
  const news = cases.find((c) => c.regressed) ?? cases.find((c) => c.changed);
  return groups.get(offer(name, [...groups.keys()], news && groupName(news))) ?? [];
}
