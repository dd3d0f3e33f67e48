// The page controller. All view state is in the URL fragment, so reload, Back and bookmarks work.
"use strict";

const CARDS_PER_PAGE = 48;
const MAX_NUMBERS_PER_CARD = 5;
const DEFAULT_STATE = {view: PHOTOS.length ? "all" : "errors", find: "", page: "1", photo: "", review: ""};
let state = {};
let current;  // the prediction that the dialog shows

function navigateTo(changes, {replace = false, canGoBack = history.state?.canGoBack} = {}) {
  const entries = Object.entries({...state, ...changes}).filter(([key, value]) => String(value) !== DEFAULT_STATE[key]);
  history[replace ? "replaceState" : "pushState"]({canGoBack}, "", `#${new URLSearchParams(entries)}`);
  render();
}

function render() {
  const previousState = state;
  const parameters = new URLSearchParams(location.hash.slice(1));
  state = Object.fromEntries(Object.entries(DEFAULT_STATE).map(([key, value]) => [key, parameters.get(key) ?? value]));
  if (!Object.hasOwn(VIEWS, state.view)) state.view = DEFAULT_STATE.view;
  const previousImage = current;
  current = PHOTOS.find(prediction => getImageId(prediction) === state.photo);
  renderControls();
  renderDialog(current !== previousImage);
  if (!current || !previousState.view) renderList();
  if (["view", "find", "page"].some(key => state[key] !== previousState[key])) scrollTo(0, 0);
  if (previousImage && !current) [...getElement("list").children].find(card => card.prediction === previousImage)?.focus();
}

function getImageId(prediction) {
  return prediction.image.toWellFormed();
}

function renderControls() {
  getElement("view").value = state.view;
  if (getElement("find").value !== state.find) getElement("find").value = state.find;
  const reviewedCount = PHOTOS.filter(labelOf).length;
  const unmatchedCount = PHOTOS.filter(loadBoxes).length - reviewedCount;
  getElement("progress").textContent = [
    `${reviewedCount} reviewed`,
    unmatchedCount && `${unmatchedCount} earlier answers do not fit these boxes`,
    unsavedLabels.size && "download them before you leave, as this browser keeps nothing",
  ].filter(Boolean).join("; ");
  getElement("download").disabled = !reviewedCount;
  getElement("labelling").hidden = !PHOTOS.some(canBeReviewed);
}

function renderList() {
  const predictions = filterPredictions(state.view, state.find);
  const pageCount = Math.max(Math.ceil(predictions.length / CARDS_PER_PAGE), 1);
  const page = Math.min(Math.max(parseInt(state.page) || 1, 1), pageCount);
  const start = (page - 1) * CARDS_PER_PAGE;
  const visible = predictions.slice(start, start + CARDS_PER_PAGE);
  getElement("list").replaceChildren(...visible.map(drawCard));
  const videos = [...new Set(visible.map(prediction => prediction.video))].filter(video => TIMELINES.has(video));
  getElement("timelines").replaceChildren(...videos.map(video => drawTimeline(video, TIMELINES.get(video), openImage)));
  getElement("page-range").textContent = predictions.length ? `${start + 1}–${start + visible.length} of ${predictions.length}` : "none";
  Object.assign(getElement("previous"), {disabled: page === 1, onclick: () => navigateTo({page: page - 1})});
  Object.assign(getElement("next"), {disabled: page === pageCount, onclick: () => navigateTo({page: page + 1})});
}

function openImage(prediction) {
  navigateTo({photo: getImageId(prediction), review: ""}, {canGoBack: true});
}

function drawCard(prediction) {
  if (prediction.error) return createElement("p", {className: "error"}, prediction.image, createElement("small", {}, prediction.error));
  const onclick = () => openImage(prediction);
  const thumbnail = createElement("span", {className: "thumbnail"}, drawAnnotatedImage(prediction, labelOf(prediction), MAX_NUMBERS_PER_CARD));
  return createElement("button", {className: "card", onclick, prediction}, thumbnail, prediction.image, drawImageSummary(prediction));
}

getElement("review").onclick = () => {
  const first = filterPredictions("unsure", state.find).find(prediction => canBeReviewed(prediction) && !labelOf(prediction));
  navigateTo({view: first ? "unsure" : "reviewed", page: 1});
  if (first) navigateTo({photo: getImageId(first), review: 1}, {canGoBack: true});
};
getElement("download").onclick = downloadLabels;
getElement("view").onchange = () => navigateTo({view: getElement("view").value, page: 1});
getElement("find").oninput = () => navigateTo({find: getElement("find").value, page: 1}, {replace: Boolean(state.find)});
getElement("view").append(...Object.entries(VIEWS).map(([value, {name}]) => new Option(name, value)));

const [{model, notes, parts}] = SHARDS;
if (SHARDS.length < parts) notes.push(`This shows ${SHARDS.length} of ${parts} shards; the others have not finished.`);
const inputKinds = PHOTOS.some(prediction => "frame" in prediction) ? "photos and video frames" : "photos";
getElement("summary").textContent = `${PHOTOS.length} ${inputKinds} ranked by ${model}; ${ERRORS.length} failed.`;
getElement("notes").textContent = notes.join(" ");
onpopstate = onpageshow = onstorage = render;
render();
