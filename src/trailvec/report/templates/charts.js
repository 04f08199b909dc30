// The bar chart of hit rates, the loss curve and the noise distribution, and helpers for the other scripts.
const getElement = (id) => document.getElementById(id);
const BLUE = "#1f5bbf", GREY = "#aeb7c5", ORANGE = "#d9600f", TEXT_COLOUR = "#1c2430";
const FONT = { family: "system-ui, sans-serif", size: 12, color: TEXT_COLOUR };
const PLOT_CONFIG = { displayModeBar: false, responsive: true };

/** Escape text for Plotly, which interprets some HTML tags, including links, in any text. */
const escapeHtml = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

/** Return a new element. Strings among `children` become text nodes. */
function createElement(tag, children, properties = {}) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function buildAxis(title, options) {
  return { title: { text: title, standoff: 8 }, fixedrange: true, automargin: true, zeroline: false, ...options };
}

function drawPlot(id, traces, layout) {
  const legend = { orientation: "h", y: 1, yanchor: "bottom" };
  Plotly.newPlot(id, traces, { margin: { l: 0, r: 8, t: 24, b: 0 }, font: FONT, legend, ...layout }, PLOT_CONFIG);
}

/** Draw a bar for each [name, hit rate]. The first is the page's own model. */
function drawHitRates(hitRates) {
  const rates = hitRates.map(([, rate]) => rate);
  const bars = {
    type: "bar", orientation: "h", x: rates, width: 0.32, hoverinfo: "skip", cliponaxis: false,
    texttemplate: "%{x:.1%}", textposition: "outside", constraintext: "none",
    marker: { color: rates.map((_, index) => (index ? GREY : BLUE)) },
  };
  drawPlot("hits", [bars], {
    margin: { l: 0, r: 0, t: 0, b: 0 },
    xaxis: { visible: false, fixedrange: true, range: [0, 1.2 * Math.max(...rates, 0.01)] },
    yaxis: { visible: false, fixedrange: true, range: [rates.length - 0.5, -0.8] },
    annotations: hitRates.map(([name], y) => (
      { text: escapeHtml(name), x: 0, y, xanchor: "left", yshift: 14, borderpad: 0, showarrow: false }
    )),
  });
}

function drawLoss(loss, untrainedLoss) {
  const epochs = loss.map((_, index) => index + 1);
  const traces = [{ name: "this model", x: epochs, y: loss, line: { color: BLUE } }];
  if (untrainedLoss) {
    const y = epochs.map(() => untrainedLoss);
    traces.push({ name: "untrained", x: epochs, y, mode: "lines", line: { color: GREY, dash: "dash" } });
  }
  drawPlot("loss", traces, {
    xaxis: buildAxis("epoch", { dtick: Math.ceil(loss.length / 5) }),
    yaxis: buildAxis("loss", { rangemode: "tozero" }),
  });
}

function drawNoise({ ranks, events, noise }) {
  const traces = [
    { name: "events", x: ranks, y: events, line: { color: BLUE } },
    { name: "negative samples", x: ranks, y: noise, line: { color: ORANGE } },
  ];
  drawPlot("noise", traces, {
    xaxis: buildAxis("rank by popularity", { type: "log", dtick: 1 }),
    yaxis: buildAxis("an item's fraction", { type: "log", dtick: 1, tickformat: "~p" }),
  });
}

// The templates omit the element of a chart that has no data.
const chartData = JSON.parse(getElement("charts").textContent);
if (getElement("hits")) drawHitRates(chartData.hitRates);
if (getElement("loss")) drawLoss(chartData.loss, chartData.untrainedLoss);
if (getElement("noise")) drawNoise(chartData.noise);
