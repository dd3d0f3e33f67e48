// Draws an image with its boxes, and the score table. Names are inserted as text, never as markup.
"use strict";

const getElement = id => document.getElementById(id);

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function formatPercent(fraction) {
  return `${100 * fraction}%`;
}

function getPersonClass(person, important) {
  if (important) return important.includes(person) ? "marked" : "";
  return person.rank === 1 || person.overridden ? "first" : "";
}

// Video frames show track ids, which are stable while the ranks change.
function getCaption(prediction, person) {
  return "frame" in prediction ? `id ${person.id}` : String(person.rank);
}

// Returns the image with a box on each person, and a number on the top `numberCount`.
function drawAnnotatedImage(prediction, important, numberCount) {
  const {width, height} = prediction;
  const frame = createElement("span", {className: "image-frame"});
  frame.style.setProperty("--aspect-ratio", width / height);
  if (prediction.picture) frame.append(createElement("img", {src: prediction.picture, alt: ""}));

  const appendOverlay = (element, person, sides) => {
    element.dataset.rank = person.rank;
    for (const [side, fraction] of Object.entries(sides)) element.style[side] = formatPercent(fraction);
    frame.append(element);
  };
  // Smaller boxes are drawn last, so that all are clickable.
  for (const person of [...prediction.ranked].sort((a, b) => computeArea(b.box) - computeArea(a.box))) {
    const [left, top, right, bottom] = person.box;
    const sides = {left: left / width, top: top / height, width: (right - left) / width, height: (bottom - top) / height};
    appendOverlay(createElement("span", {className: `box ${getPersonClass(person, important)}`}), person, sides);
  }
  for (const person of prediction.ranked.slice(0, numberCount)) {
    const number = createElement("span", {className: `number ${getPersonClass(person, important)}`}, getCaption(prediction, person));
    appendOverlay(number, person, {});
  }
  observeFrameSize(frame, prediction);
  return frame;
}

// Returns a square around a face, or around the top of a body.
function drawCloseUp(prediction, {box: [left, top, right, bottom]}) {
  const side = 1.2 * Math.min(right - left, bottom - top);
  const image = createElement("img", {src: prediction.picture, alt: ""});
  image.style.width = formatPercent(prediction.width / side);
  image.style.left = formatPercent(0.5 - (left + right) / 2 / side);
  image.style.top = formatPercent(-top / side);
  return createElement("span", {className: "close-up"}, image);
}

function drawScoreTable(prediction, important, isReviewing) {
  const columns = Object.entries({
    Rank: person => createElement("button", {ariaLabel: `${isReviewing ? "Choose" : "Highlight"} rank ${person.rank}`}, String(person.rank)),
    Person: person => prediction.picture && drawCloseUp(prediction, person),
    Score: person => formatScore(person.score),
    "Model's rank": person => person.model_rank,
    Id: person => person.id,
    Confidence: person => person.confidence?.toFixed(2),
  }).filter(([, getCell]) => prediction.ranked.some(getCell));
  const rows = prediction.ranked.map(person => {
    const cells = columns.map(([name, getCell]) => createElement("td", {className: name.toLowerCase().replace(/\W+/g, "-")}, getCell(person) ?? ""));
    const row = createElement("tr", {className: getPersonClass(person, important)}, ...cells);
    row.dataset.rank = person.rank;
    return row;
  });
  return createElement("table", {}, createElement("tr", {}, ...columns.map(([name]) => createElement("th", {}, name))), ...rows);
}

function drawImageSummary(prediction) {
  const personCount = prediction.ranked.length;
  const important = labelOf(prediction);
  const details = [
    important && `✓ reviewed${important.length ? "" : ": no main person"}`,
    prediction.overridden && `overridden${prediction.people.some(person => person.overridden) ? "" : ": no main person"}`,
    personCount === 1 ? "1 person" : personCount ? `${personCount} people` : "nobody",
    prediction.ranked[0]?.id && `first: id ${prediction.ranked[0].id}`,
    "margin" in prediction && `leads the second by ${formatScore(prediction.margin)}`,
    "clarity" in prediction && personCount && `clarity ${prediction.clarity.toFixed(2)}`,
    !prediction.picture && "the photo has changed or gone",
  ];
  return createElement("small", {}, details.filter(Boolean).join(" · "));
}
