// Draws the charts. Names from the run reach the page only through textContent.
"use strict";

const run = JSON.parse(document.getElementById("data").textContent);
const plots = [];
const curves = run.charts.flatMap((chart) => chart.series);
const whole = {
  min: Math.min(0, ...curves.map((curve) => curve.step[0])),
  max: Math.max(1, run.steps, ...curves.map((curve) => curve.step.at(-1))),
};
let view = whole;

const LOG_RATIO = 100; // positive values that span more than this start on a log scale
const PIN_GAP = 36; // pixels
const TAP_WIDTH = 10; // pixels; a finger that moves less is tapping

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const role = (curve, at) => (at === 0 && curve.name !== "val_loss" ? "first" : "second");
// The scheduled rate is recorded only while it differs, so its gaps must stay open.
const isPatchy = (curve) => curve.name === "scheduled_lr";
const count = (value) => Math.round(value).toLocaleString("en-US");

function element(tag, parent, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function format(value, unit) {
  if (value == null) return "";
  const short = (number) => String(Number(number.toPrecision(4)));
  const size = Math.abs(value);
  if (unit === "bytes") {
    return size >= 2 ** 30 ? `${short(value / 2 ** 30)} GiB` : `${short(value / 2 ** 20)} MiB`;
  }
  if (unit === "seconds") return size < 1 ? `${short(value * 1000)} ms` : `${short(value)} s`;
  if (size !== 0 && (size < 1e-3 || size >= 1e6)) {
    return Number(value.toPrecision(3)).toExponential().replace("+", "");
  }
  return size >= 1000 ? count(value) : short(value);
}

function zoom(min, max) {
  view = { min: Math.max(min, whole.min), max: Math.min(Math.max(max, min + 2), whole.max) };
  const zoomed = view.min > whole.min || view.max < whole.max;
  document.getElementById("reset").disabled = !zoomed;
  document.getElementById("range").textContent = zoomed
    ? `Steps ${count(view.min)} to ${count(view.max)}`
    : "Drag across a chart to zoom.";
  for (const plot of plots) {
    plot.setCursor({ left: -10, top: -10 }); // it would point at another step now
    plot.setScale("x", view);
  }
}

const inView = (step) => step >= view.min && step <= view.max;

function drawEvents(plot) {
  const { ctx, bbox } = plot;
  const x = (step) => plot.valToPos(Math.min(Math.max(step, view.min), view.max), "x", true);
  const rule = (step, name) => {
    ctx.fillStyle = colour(name);
    ctx.fillRect(Math.round(x(step)), bbox.top, uPlot.pxRatio, bbox.height);
  };
  ctx.save();
  ctx.globalAlpha = 0.16;
  ctx.fillStyle = colour("acted");
  for (const [first, last] of run.discarded) {
    ctx.fillRect(x(first), bbox.top, x(last) - x(first), bbox.height);
  }
  ctx.globalAlpha = 0.6;
  for (const step of run.resumes.filter(inView)) rule(step, "good");
  for (const mark of run.marks) if (inView(mark.step)) rule(mark.step, mark.acted ? "acted" : "told");
  ctx.restore();
}

function drawNonFinite(plot, chart) {
  const { ctx, bbox } = plot;
  const radius = 3 * uPlot.pxRatio;
  ctx.save();
  ctx.fillStyle = colour("bad");
  for (const step of chart.series.flatMap((curve) => curve.bad).filter(inView)) {
    ctx.beginPath();
    ctx.arc(plot.valToPos(step, "x", true), bbox.top + radius, radius, 0, 2 * Math.PI);
    ctx.fill();
  }
  ctx.restore();
}

function showCards(numbers) {
  for (const [index, card] of document.querySelectorAll(".card").entries()) {
    card.classList.toggle("chosen", numbers.includes(index + 1));
  }
  document.querySelector(".chosen").scrollIntoView();
}

// Numbered buttons above the first chart, each leading to its card.
function placePins(plot) {
  for (const pin of plot.over.querySelectorAll(".pin")) pin.remove();
  const clusters = [];
  for (const mark of run.marks.filter((one) => one.card && inView(one.step)).sort((a, b) => a.step - b.step)) {
    const left = plot.valToPos(mark.step, "x");
    if (!clusters.length || left - clusters.at(-1).left >= PIN_GAP) clusters.push({ left, marks: [] });
    clusters.at(-1).marks.push(mark);
  }
  for (const { left, marks } of clusters) {
    const cards = marks.map((mark) => mark.card);
    const [first, last] = [Math.min(...cards), Math.max(...cards)];
    element("button", plot.over, {
      className: `pin number ${marks.some((mark) => mark.acted) ? "acted" : "told"}`,
      textContent: first === last ? first : `${first}–${last}`,
      title: marks.slice(0, 10).map((mark) => `${mark.label} at step ${count(mark.step)}`).join("\n"),
      onclick: () => showCards(cards),
    }).style.left = `${left}px`;
  }
}

// The index of the reading in view that is nearest to a step, or -1 if none is in view.
function nearest(curve, step) {
  const distance = (index) => Math.abs(curve.step[index] - step);
  const better = (best, at, index) => inView(at) && (best < 0 || distance(index) <= distance(best));
  return curve.step.reduce((best, at, index) => (better(best, at, index) ? index : best), -1);
}

function reading(curve, index, unit) {
  const mean = curve.mean[index];
  if (mean == null) return "not finite";
  if (!curve.low) return format(mean, unit);
  const [low, high] = [curve.low[index], curve.high[index]].map((value) => format(value, unit));
  return low === high ? low : `${format(mean, unit)} (${low} to ${high})`;
}

// The caption shows the values under the cursor, and otherwise the last ones in view.
function showReadings(plot, chart, labels) {
  const hovering = plot.cursor.left >= 0;
  chart.series.forEach((curve, at) => {
    const step = hovering ? plot.posToVal(plot.cursor.left, "x") : view.max;
    const index = nearest(curve, step);
    const far = Math.abs(curve.step[index] - step) > (view.max - view.min) / 100 + 1;
    labels[at].textContent =
      index < 0 || (isPatchy(curve) && far)
        ? curve.name
        : `${curve.name} ${reading(curve, index, chart.unit)} at step ${count(curve.step[index])}`;
  });
}

// Each curve is a line, and where steps were merged also a band between their extremes.
function layers(chart) {
  const [tables, series, bands] = [[], [{}], []];
  chart.series.forEach((curve, at) => {
    const name = role(curve, at);
    const sparse = curve.step.length === 1 || (curve.name === "val_loss" && curve.step.length <= 80);
    series.push({
      stroke: () => colour(name),
      width: curve.step.length > 600 ? 1 : 1.6,
      points: { show: sparse, size: 5, fill: () => colour(name) },
      ...(isPatchy(curve) && { paths: () => null, points: { show: true, size: 2 } }),
    });
    tables.push(curve.low ? [curve.step, curve.mean, curve.high, curve.low] : [curve.step, curve.mean]);
    if (curve.low) {
      const edge = { stroke: () => `${colour(name)}40`, width: 1, points: { show: false } };
      series.push({ ...edge }, { ...edge });
      bands.push({ series: [series.length - 2, series.length - 1], fill: () => `${colour(name)}30` });
    }
  });
  return { data: uPlot.join(tables), series, bands };
}

function valueScale(log, unit) {
  if (!log) {
    // From zero, or a few megabytes of drift would look like a leak.
    if (unit === "bytes") return { range: (_, min, max) => [0, 1.2 * (max || 1)] };
    return { range: (_, min, max) => (min == null ? [0, 1] : uPlot.rangeNum(min, max, 0.1, true)) };
  }
  // uPlot's own log scale has ticks for a limited range only, and a ruined run can leave it.
  return {
    distr: 100,
    fwd: Math.log10,
    bwd: (power) => 10 ** power,
    range: (_, min, max) => {
      const margin = Math.max(1.1, (max / min) ** 0.05);
      return min == null ? [1, 10] : [min / margin, max * margin];
    },
  };
}

function logTicks(plot, _, min, max) {
  const decades = Math.log10(max) - Math.log10(min);
  const room = plot.bbox.height / uPlot.pxRatio / 24;
  const every = Math.ceil(decades / room);
  const factors = decades < 0.5 ? [1, 1.5, 2, 3, 4, 5, 6, 8] : decades * 3 < room ? [1, 2, 5] : [1];
  const ticks = [];
  for (let power = Math.floor(Math.log10(min) / every) * every; 10 ** power <= max; power += every) {
    ticks.push(...factors.map((factor) => factor * 10 ** power));
  }
  const shown = ticks.filter((tick) => tick >= min && tick <= max);
  return shown.length >= 2 ? shown : evenTicks(min, max, room);
}

// For a range too narrow to hold two of the round values of a log scale.
function evenTicks(min, max, room) {
  const least = (max - min) / Math.max(room, 5);
  const power = 10 ** Math.floor(Math.log10(least));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
  const first = Math.ceil(min / gap);
  return Array.from({ length: Math.floor(max / gap) - first + 1 }, (_, n) => (first + n) * gap);
}

// uPlot listens to the mouse only. A sideways drag selects; an upward one still scrolls the page.
function zoomOnTouch(plot) {
  const position = (event) => event.clientX - plot.over.getBoundingClientRect().left;
  const on = (type, handle) =>
    plot.over.addEventListener(type, (event) => event.pointerType === "touch" && handle(event));
  let from = 0;
  const selection = (event) => ({
    left: Math.min(from, position(event)),
    width: Math.abs(position(event) - from),
    top: 0,
    height: plot.over.clientHeight,
  });
  on("pointerdown", (event) => (from = position(event)));
  on("pointermove", (event) => plot.setSelect(selection(event), false));
  on("pointercancel", () => plot.setSelect({ width: 0, height: 0 }, false));
  on("pointerup", (event) => {
    const selected = selection(event);
    plot.setSelect(selected.width > TAP_WIDTH ? selected : { width: 0, height: 0 });
  });
}

function options(chart, log, width, labels) {
  const leading = chart === run.charts[0];
  const axis = {
    stroke: () => colour("quiet"),
    font: "11px system-ui, sans-serif",
    grid: { stroke: () => colour("rule"), width: 1 },
    ticks: { show: false },
  };
  return {
    width,
    height: leading ? 250 : 112,
    padding: [leading ? 24 : 6, 28, 0, 0],
    legend: { show: false },
    cursor: {
      y: false,
      points: { show: false },
      sync: { key: "steps", filters: { pub: (type) => type === "mousemove" || type === "mouseleave" } },
      drag: { setScale: false },
      bind: { dblclick: () => () => zoom(whole.min, whole.max) },
    },
    scales: { x: { time: false, range: () => [view.min, view.max] }, y: valueScale(log, chart.unit) },
    axes: [
      { ...axis, size: 24, space: 80, values: (_, ticks) => ticks.map((t) => (t % 1 ? "" : count(t))) },
      {
        ...axis,
        size: 68,
        space: 24,
        ...(chart.unit === "bytes" && { incrs: Array.from({ length: 50 }, (_, power) => 2 ** power) }),
        values: (_, ticks) => ticks.map((tick) => format(tick, chart.unit)),
        ...(log && { splits: logTicks, filter: (_, ticks) => ticks }),
      },
    ],
    hooks: {
      drawAxes: [drawEvents],
      draw: [(plot) => drawNonFinite(plot, chart), (plot) => leading && placePins(plot)],
      init: [zoomOnTouch],
      setCursor: [(plot) => showReadings(plot, chart, labels)],
      setScale: [(plot) => showReadings(plot, chart, labels)],
      setSelect: [
        (plot) => {
          const { left, width: selected } = plot.select;
          plot.setSelect({ width: 0, height: 0 }, false);
          if (selected > 2) zoom(plot.posToVal(left, "x"), plot.posToVal(left + selected, "x"));
        },
      ],
    },
  };
}

function addChart(chart, parent) {
  const box = element("div", parent, { className: "chart" });
  const caption = element("div", box, { className: "caption" });
  element("b", caption, { textContent: chart.title });
  const labels = chart.series.map((curve, at) => {
    const label = element("span", caption);
    label.style.color = `var(--${role(curve, at)})`;
    return label;
  });
  const values = chart.series.flatMap((c) => [...(c.low ?? c.mean), ...(c.high ?? [])]);
  const finite = values.filter((value) => value != null);
  const low = finite.reduce((a, b) => Math.min(a, b), Infinity);
  const high = finite.reduce((a, b) => Math.max(a, b), -Infinity);
  const positive = low > 0 && finite.length > 0;
  const toggle = element("button", caption, { hidden: !positive, title: "Switch the scale" });
  let log = positive && high > LOG_RATIO * low && chart.title !== "Learning rate";
  const slot = plots.length;
  const draw = () => {
    const { data, ...parts } = layers(chart);
    plots[slot]?.destroy();
    toggle.textContent = log ? "log" : "linear";
    const width = document.getElementById("charts").clientWidth;
    plots[slot] = new uPlot({ ...options(chart, log, width, labels), ...parts }, data, box);
    plots[slot].setScale("x", view);
    showReadings(plots[slot], chart, labels);
  };
  toggle.onclick = () => {
    log = !log;
    draw();
  };
  draw();
}

const charts = document.getElementById("charts");
const more = document.getElementById("more");
const later = run.charts.filter((chart) => chart.more && chart !== run.charts[0]);
for (const chart of run.charts) if (!later.includes(chart)) addChart(chart, charts);
if (!run.charts.length) element("p", charts, { textContent: "No metric was recorded." });
more.hidden = !later.length;
more.addEventListener("toggle", () => later.forEach((chart) => addChart(chart, more)), { once: true });

document.getElementById("reset").onclick = () => zoom(whole.min, whole.max);
for (const button of document.querySelectorAll("button[data-first]")) {
  button.onclick = () => {
    const [first, last] = [Number(button.dataset.first), Number(button.dataset.last)];
    const margin = Math.max(40, (last - first) / 2);
    zoom(first - margin, last + margin);
    document.getElementById("curves").scrollIntoView();
  };
}
new ResizeObserver(() => {
  for (const plot of plots) plot.setSize({ width: charts.clientWidth, height: plot.height });
}).observe(charts);
matchMedia("(prefers-color-scheme: dark)").onchange = () => plots.forEach((plot) => plot.redraw());
