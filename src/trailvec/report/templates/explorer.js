// The item search and each item's lists. An item is an index into the columns of the page's data, and only
// the first `itemCount` items have lists.
const data = JSON.parse(getElement("data").textContent);
const { ids, labels, events, count: itemCount, lists } = data;
const searchBox = getElement("search");
const matchList = getElement("matches");
const matchCount = getElement("match-count");
const resultPanel = getElement("result");
const heading = getElement("selected");
const MATCH_PAGE_SIZE = 50;
const MAP_DELAY_MILLISECONDS = 300;
// Unicode does not decompose these.
const ASCII_EQUIVALENTS = {
  ß: "ss", ø: "o", ł: "l", œ: "oe", æ: "ae", đ: "d", ð: "d", þ: "th", ħ: "h", ı: "i",
  "’": "'", "‘": "'", ʼ: "'", "“": '"', "”": '"', "‐": "-", "–": "-", "—": "-",
};
const INFLECTION_RULES = [
  [/(..)ies$/, "$1y"], [/(..)ves$/, "$1f"], [/(..[sxzho])es$/, "$1"], [/(..[^s])s$/, "$1"],
  [/(..)y$/, "$1ies"], [/(..)fe?$/, "$1ves"],
];

const getName = (item) => labels[item] || ids[item];
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const normalizeText = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase()
  .replace(/\P{ASCII}/gu, (character) => ASCII_EQUIVALENTS[character] ?? character);
const searchTexts = Array.from({ length: itemCount }, (_, item) => normalizeText(`${ids[item]} ${labels[item]}`));
const highlightOnMap = data.points ? drawMap(data, getName, (item) => navigateTo(item, false)) : () => {};
let selectedItem = null;
let isTyping = false;
let mapTimer = null;

function renderItem(item) {
  const details = [labels[item] && ids[item], !events[item] && "new"].filter(Boolean);
  return [createElement("bdi", [getName(item)]), " ", createElement("small", [details.join(", ")])];
}

function renderLink(item, afterClick) {
  if (item >= itemCount) return createElement("span", renderItem(item));
  return createElement("button", renderItem(item), { onclick() { navigateTo(item); afterClick?.(); } });
}

function formatEvidence(list, item, rank) {
  const together = list.together[item][rank];
  const lift = list.lift[item][rank];
  const similarity = list.similarity[item][rank];
  const liftText = lift === null ? "" : ` (lift ${lift < 10 ? lift : Math.round(lift).toLocaleString("en")})`;
  const phrases = [];
  if (list.is_fallback[item][rank]) phrases.push("fallback, because this item has too few events");
  if (together) phrases.push(`together in ${formatCount(together, "session")}${liftText}`);
  if (together === 0) phrases.push("never together");
  if (together === null && data.hasCounts) phrases.push("co-occurrence count not stored");
  if (similarity !== null) phrases.push(`similarity\u00a0${similarity.toFixed(2)}`);
  return phrases.join(" · ");
}

/** Show the item's lists and highlight it on the map, which moves to it if `shouldPanMap`. */
function showItem(item, shouldPanMap = true) {
  resultPanel.hidden = false;
  if (item === selectedItem) return;
  selectedItem = item;
  heading.replaceChildren(...renderItem(item), " ", createElement("small", [formatCount(events[item], "event")]));
  for (const [name, list] of Object.entries(lists)) {
    const neighbours = list.indices[item].filter((neighbour) => neighbour >= 0);
    const entries = neighbours.map((neighbour, rank) => createElement("li", [
      // The clicked button is removed, so the focus moves to the heading.
      renderLink(neighbour, () => heading.focus()),
      createElement("small", [formatEvidence(list, item, rank)], { className: "evidence" }),
    ]));
    getElement(name).replaceChildren(...entries);
  }
  // Drawing the map is slow, so while the user types it waits for a pause.
  const highlightItem = () => highlightOnMap(item, lists.similar.indices[item], shouldPanMap);
  clearTimeout(mapTimer);
  if (isTyping) mapTimer = setTimeout(highlightItem, MAP_DELAY_MILLISECONDS);
  else highlightItem();
}

// The URL fragment holds the item's id, so that Back, reloading and sharing preserve the selection.
const toFragment = (item) => `#item=${encodeURIComponent(ids[item])}`;

function navigateTo(item, shouldPanMap = true) {
  isTyping = false;
  showItem(item, shouldPanMap);
  location.hash = toFragment(item);
}

/** Show the best match of the search. One run of keystrokes makes one entry in the browser's history. */
function previewItem(item) {
  const shouldReplaceEntry = isTyping;
  isTyping = true;
  showItem(item);
  const url = new URL(toFragment(item), location.href);
  if (shouldReplaceEntry) location.replace(url);
  else location.assign(url);
}

/** Show the item that the URL names, or else the best seller if it names none. */
function showFragmentItem() {
  const namesItem = location.hash.startsWith("#item=");
  const itemId = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("item");
  const item = namesItem ? ids.slice(0, itemCount).indexOf(itemId) : 0;
  if (item !== selectedItem) isTyping = false;
  if (item >= 0) return showItem(item, namesItem);
  resultPanel.hidden = true;
  matchCount.textContent = `This page has no item ${itemId}.`;
}

function showMatches(items, limit) {
  const hiddenCount = items.length - limit;
  const suffix = hiddenCount > 0 ? `, of which ${limit} are shown` : "";
  matchCount.textContent = `${items.length.toLocaleString("en")} found${suffix}`;
  matchList.replaceChildren(...items.slice(0, limit).map((item) => renderLink(item)));
  if (hiddenCount > 0) {
    matchList.append(createElement("button", [`Show the other ${hiddenCount.toLocaleString("en")}`], { onclick() {
      showMatches(items, Infinity);
      matchList.children[limit].focus();
    } }));
  }
}

/** Return the items that contain every word of the query in some inflection, exact matches first. */
function searchItems(query) {
  const text = normalizeText(query);
  if (!text) return [];
  const wordForms = text.split(/\s+/).map((word) => [word, ...INFLECTION_RULES.map((rule) => word.replace(...rule))]);
  const isMatch = (item) => wordForms.every((forms) => forms.some((form) => searchTexts[item].includes(form)));
  const isExactMatch = (item) => [ids, labels].some((column) => normalizeText(column[item]) === text);
  const scoreItem = (item) => ({ item, score: (ids[item] === query) + isExactMatch(item) });
  const matches = [...searchTexts.keys()].filter(isMatch).map(scoreItem);
  return matches.sort((left, right) => right.score - left.score).map(({ item }) => item);
}

searchBox.oninput = () => {
  const query = searchBox.value.trim();
  const items = searchItems(query);
  showMatches(items, MATCH_PAGE_SIZE);
  if (!query) matchCount.textContent = "";
  if (items.length) previewItem(items[0]);
  else resultPanel.hidden = Boolean(query);
};
searchBox.onchange = () => { isTyping = false; };
searchBox.onkeydown = matchList.onkeydown = (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step) return;
  event.preventDefault();
  const focusOrder = [searchBox, ...matchList.children];
  focusOrder[focusOrder.indexOf(event.target) + step]?.focus();
};
onhashchange = showFragmentItem;
showFragmentItem();
if (location.hash) (resultPanel.hidden ? searchBox : heading).scrollIntoView();
