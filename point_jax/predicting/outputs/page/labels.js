// Review labels. localStorage holds the important people's boxes under each image's keys,
// so labels persist across reloads and across reports on the same images.
"use strict";

const MIN_MATCH_IOU = 0.7;
const BYTE_ORDER_MARK = "\ufeff";  // without which Excel garbles names that are not ASCII
const unsavedLabels = new Map();  // labels that localStorage rejected
const undoStack = [];

function computeArea([left, top, right, bottom]) {
  return Math.max(right - left, 0) * Math.max(bottom - top, 0);
}

function computeIou(first, second) {
  const intersection = computeArea(first.map((side, i) => (i < 2 ? Math.max : Math.min)(side, second[i])));
  return intersection / (computeArea(first) + computeArea(second) - intersection);
}

function canBeReviewed(prediction) {
  return Boolean(prediction.keys) && prediction.ranked.length > 0;
}

function loadBoxes(prediction) {
  if (!prediction.keys) return null;
  if (unsavedLabels.has(prediction)) return unsavedLabels.get(prediction);
  try {
    return JSON.parse(prediction.keys.map(key => localStorage.getItem(`point_jax ${key}`)).find(Boolean) ?? null);
  } catch {
    return null;
  }
}

// Returns the image's important people (possibly empty), or null if it has not been reviewed.
function labelOf(prediction) {
  const boxes = canBeReviewed(prediction) && loadBoxes(prediction);
  if (!boxes) return null;
  const findBestMatch = box => prediction.ranked.reduce((a, b) => computeIou(b.box, box) > computeIou(a.box, box) ? b : a);
  const people = boxes.map(findBestMatch);
  return people.every((person, i) => computeIou(person.box, boxes[i]) > MIN_MATCH_IOU) ? people : null;
}

// If `people` is null, the label is removed.
function setLabel(prediction, people) {
  undoStack.push({prediction, boxes: loadBoxes(prediction)});
  storeBoxes(prediction, people && people.map(person => person.box));
}

// Restores what the latest `setLabel` replaced, and returns its prediction.
function undoLabel() {
  const {prediction, boxes} = undoStack.pop();
  storeBoxes(prediction, boxes);
  return prediction;
}

function storeBoxes(prediction, boxes) {
  try {
    for (const key of prediction.keys) {
      if (boxes) localStorage.setItem(`point_jax ${key}`, JSON.stringify(boxes));
      else localStorage.removeItem(`point_jax ${key}`);
    }
    unsavedLabels.delete(prediction);
  } catch {
    unsavedLabels.set(prediction, boxes);
  }
}

function formatLabelsCsv() {
  const rows = ["image,x,y,width,height,important,image_width,image_height,reviewed"];
  for (const prediction of PHOTOS) {
    const important = labelOf(prediction);
    if (!important) continue;
    const path = `"${prediction.path.replaceAll('"', '""')}"`;
    for (const person of prediction.people) {
      const [left, top, right, bottom] = person.box;
      const box = [left, top, right - left, bottom - top].map(number => number.toFixed(2));
      rows.push([path, ...box, Number(important.includes(person)), prediction.width, prediction.height, 1].join(","));
    }
  }
  return `${rows.join("\n")}\n`;
}

function downloadLabels() {
  const href = URL.createObjectURL(new Blob([BYTE_ORDER_MARK, formatLabelsCsv()], {type: "text/csv"}));
  Object.assign(document.createElement("a"), {href, download: "labels.csv"}).click();
}
