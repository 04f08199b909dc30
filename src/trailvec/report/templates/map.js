// The 2-D map of items. Coordinates are in the unit square, and a view is its centre and width.
const COLOURS = [
  "#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b",
  "#e377c2", "#17becf", "#bcbd22", "#003f5c", "#7fc97f", "#fdbf6f",
];
const FULL_VIEW = { x: 0.5, y: 0.5, span: 1.1 };
const MAX_LABEL_COUNT = 30, MAX_LABEL_LENGTH = 28, CHARACTER_WIDTH_PIXELS = 6.8;

/** Draw the map, and return a function that highlights an item and its neighbours on it. */
function drawMap({ points: [xs, ys], events, groupings }, getName, onSelect) {
  const map = getElement("map"), items = [...xs.keys()];
  const getMarkerSize = (item) => 5 + 7 * Math.sqrt(events[item] / events[0]);
  let grouping = groupings[0], isolatedCode = null, highlightedItems = [0], view = FULL_VIEW;
  const isShown = (item) => isolatedCode === null || grouping.codes[item] === isolatedCode;
  const buildTrace = (traceItems, marker, options) => (
    { type: "scatter", mode: "markers", x: traceItems.map((item) => xs[item]), y: traceItems.map((item) => ys[item]), marker, ...options }
  );
  const getAxisRanges = () => ({
    "xaxis.range": [view.x - view.span / 2, view.x + view.span / 2],
    "yaxis.range": [view.y - view.span / 2, view.y + view.span / 2],
  });

  /** Return labels for the highlighted items and then the most popular, skipping any that would overlap. */
  function buildLabels() {
    const { clientWidth: width, clientHeight: height } = map, labelBoxes = [], annotations = [];
    for (const item of new Set([...highlightedItems, ...items.filter(isShown)])) {
      const x = ((xs[item] - view.x) / view.span + 0.5) * width;
      const y = ((ys[item] - view.y) / view.span + 0.5) * height;
      if (x < 0 || x > width || y < 0 || y > height - 26) continue;
      const name = getName(item);
      const text = name.length > MAX_LABEL_LENGTH ? `${name.slice(0, MAX_LABEL_LENGTH - 1)}…` : name;
      const halfWidth = CHARACTER_WIDTH_PIXELS * text.length / 2;
      const centreX = Math.min(Math.max(x, halfWidth), width - halfWidth);
      const gap = highlightedItems.includes(item) ? 19 : 44;
      const overlaps = (box) => Math.abs(box.centreX - centreX) < box.halfWidth + halfWidth + gap / 2 && Math.abs(box.y - y) < gap;
      if (labelBoxes.some(overlaps)) continue;
      labelBoxes.push({ centreX, y, halfWidth });
      annotations.push({
        name: String(item), text: item === highlightedItems[0] ? `<b>${escapeHtml(text)}</b>` : escapeHtml(text), x: xs[item], y: ys[item],
        xshift: centreX - x, yshift: 16, showarrow: false, captureevents: true, bgcolor: "#ffffffcc", borderpad: 0,
      });
      if (annotations.length === MAX_LABEL_COUNT) break;
    }
    return annotations;
  }

  function drawPoints() {
    const groups = Map.groupBy(items.filter(isShown), (item) => grouping.codes[item]);
    const traces = [...groups].sort(([a], [b]) => (a < 0 ? -1 : b < 0 ? 1 : b - a)).map(([code, traceItems]) => buildTrace(
      traceItems,
      { color: COLOURS[code] ?? GREY, size: traceItems.map(getMarkerSize), opacity: 0.75, line: { width: 0 } },
      { customdata: traceItems, text: traceItems.map((item) => escapeHtml(getName(item))), hoverinfo: "text" },
    ));
    const rings = { symbol: "circle-open", color: TEXT_COLOUR, size: highlightedItems.map((item, index) => getMarkerSize(item) + (index ? 4 : 9)) };
    traces.push(buildTrace(highlightedItems, { ...rings, opacity: 1, line: { width: highlightedItems.map((_, index) => (index ? 1 : 3)) } }, { hoverinfo: "skip" }));
    const [xaxis, yaxis] = Object.values(getAxisRanges()).map((range) => ({ visible: false, range }));
    return Plotly.react(map, traces, {
      xaxis, yaxis, annotations: buildLabels(), font: { ...FONT, size: 11 }, margin: { l: 0, r: 0, t: 0, b: 0 },
      showlegend: false, dragmode: "pan", hovermode: "closest", hoverdistance: 8,
    }, { ...PLOT_CONFIG, scrollZoom: true, doubleClick: false, showTips: false });
  }

  function updateView(change) {
    view = { ...view, ...change };
    Plotly.relayout(map, { ...getAxisRanges(), annotations: buildLabels() });
  }

  function computeHighlightView() {
    const x = xs[highlightedItems[0]], y = ys[highlightedItems[0]];
    const distances = highlightedItems.map((item) => Math.max(Math.abs(xs[item] - x), Math.abs(ys[item] - y))).sort((a, b) => a - b);
    // The 80th percentile keeps one distant neighbour from widening the view.
    return { x, y, span: Math.min(Math.max(2.8 * distances[Math.floor(0.8 * distances.length)], 0.03), 2) };
  }

  function drawLegend() {
    const codes = [...grouping.groups.keys(), -1].filter((code) => grouping.codes.includes(code));
    const buttons = codes.map((code) => createElement(
      "button",
      [createElement("i", [], { style: `background: ${COLOURS[code] ?? GREY}` }), grouping.groups[code] ?? "Other"],
      { ariaPressed: "false", onclick() {
        isolatedCode = isolatedCode === code ? null : code;
        buttons.forEach((button, index) => { button.ariaPressed = String(codes[index] === isolatedCode); });
        drawPoints();
      } },
    ));
    getElement("legend").replaceChildren(...buttons);
  }

  function findCentralItem() {
    const getDistance = (item) => Math.hypot(xs[item] - view.x, ys[item] - view.y);
    return items.filter(isShown).reduce((best, item) => (getDistance(item) < getDistance(best) ? item : best));
  }

  const zoom = (factor) => () => updateView({ span: view.span * factor });
  const pan = (right, up) => () => updateView({ x: view.x + right * view.span / 8, y: view.y + up * view.span / 8 });
  const keyHandlers = {
    ArrowLeft: pan(-1, 0), ArrowRight: pan(1, 0), ArrowUp: pan(0, 1), ArrowDown: pan(0, -1),
    "+": zoom(0.6), "=": zoom(0.6), "-": zoom(1 / 0.6), Home: () => updateView(FULL_VIEW), Enter: () => onSelect(findCentralItem()),
  };
  map.onkeydown = (event) => {
    if (!(event.key in keyHandlers) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keyHandlers[event.key]();
  };
  getElement("zoom-in").onclick = keyHandlers["+"];
  getElement("zoom-out").onclick = keyHandlers["-"];
  getElement("zoom-all").onclick = keyHandlers.Home;
  getElement("zoom-selected").onclick = () => updateView(computeHighlightView());
  getElement("colouring").append(...groupings.map(({ name }) => new Option(name)));
  getElement("colouring").onchange = ({ target }) => {
    [grouping, isolatedCode] = [groupings[target.selectedIndex], null];
    drawLegend();
    drawPoints();
  };
  drawLegend();
  drawPoints();
  map.on("plotly_click", ({ points }) => onSelect(points[0].customdata));
  map.on("plotly_clickannotation", ({ annotation }) => onSelect(Number(annotation.name)));
  map.on("plotly_relayout", (change) => {
    if ("annotations" in change) return;
    const [[left, right], [bottom, top]] = [map.layout.xaxis.range, map.layout.yaxis.range];
    view = { x: (left + right) / 2, y: (bottom + top) / 2, span: right - left };
    Plotly.relayout(map, { annotations: buildLabels() });
  });

  return (item, neighbours, shouldPan) => {
    highlightedItems = [item, ...neighbours.filter((neighbour) => neighbour >= 0 && neighbour < xs.length)];
    if (shouldPan) view = computeHighlightView();
    drawPoints();
  };
}
