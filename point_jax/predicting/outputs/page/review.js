// The dialog that shows one image. It saves labels only in review mode.
"use strict";

const BUTTON_IDS_BY_KEY = {
  enter: "confirm", s: "several", n: "nobody", c: "clear", r: "edit", u: "undo", arrowleft: "back", arrowright: "skip", escape: "close",
};
let selectedPeople = null;  // the selection in multi-select mode, otherwise null

function isReviewing() {
  return Boolean(state.review) && canBeReviewed(current);
}

function renderDialog(isNewImage = false) {
  if (isNewImage) selectedPeople = null;
  for (const button of document.querySelectorAll(".undo")) button.hidden = !undoStack.length;
  if (!current) return getElement("detail").close();
  getElement("title").replaceChildren(current.image, drawImageSummary(current));
  const important = selectedPeople ?? labelOf(current);
  getElement("stage").replaceChildren(drawAnnotatedImage(current, important, Infinity));
  getElement("rows").replaceChildren(drawScoreTable(current, important, isReviewing()));
  const question = selectedPeople ? "Click each main person, then confirm." : "Click the main person, or confirm the one in color.";
  getElement("question").textContent = isReviewing() ? `${getElement("progress").textContent}. ${question}` : "";
  for (const id of ["confirm", "several", "nobody", "clear"]) getElement(id).hidden = !isReviewing();
  getElement("edit").hidden = isReviewing() || !canBeReviewed(current);
  getElement("confirm").disabled = selectedPeople?.length === 0;
  getElement("clear").disabled = !loadBoxes(current);
  getElement("several").setAttribute("aria-pressed", Boolean(selectedPeople));
  getElement("legend").querySelector(".marked").hidden = !canBeReviewed(current);
  if (!getElement("detail").open) getElement("detail").showModal();
  if (isNewImage) getElement("rows").scrollTo(0, 0);
  getElement("content").focus();
}

function closeImage() {
  if (history.state?.canGoBack) history.back();
  else navigateTo({photo: "", review: ""}, {replace: true});
}

// Returns the next (1) or previous (-1) image that has people. Review mode advances to an unlabelled one.
function findNeighbor(step) {
  const needsLabel = prediction => canBeReviewed(prediction) && (step < 0 || state.view === "reviewed" || !labelOf(prediction));
  const predictions = filterPredictions(state.view, state.find);
  const index = predictions.indexOf(current);
  const candidates = step > 0 ? predictions.slice(index + 1) : predictions.slice(0, Math.max(index, 0)).reverse();
  return candidates.find(state.review ? needsLabel : prediction => prediction.ranked.length);
}

function showImage(prediction) {
  if (prediction) navigateTo({photo: getImageId(prediction)}, {replace: true});
  else closeImage();
}

function showMessage(text) {
  for (const element of document.querySelectorAll(".saved")) element.textContent = text;
}

function saveLabel(people, click) {
  // The second click of a double click would label the next image.
  if (click.detail > 1) return;
  const next = findNeighbor(1);
  setLabel(current, people);
  const ranks = people.map(person => person.rank).sort((a, b) => a - b);
  const answer = ranks.length ? `number${ranks.length > 1 ? "s" : ""} ${ranks.join(", ")}` : "no main person";
  showMessage(`Saved for ${current.image}: ${answer}.`);
  showImage(next);
}

function togglePerson(person) {
  const marked = selectedPeople ?? labelOf(current) ?? [];
  selectedPeople = marked.includes(person) ? marked.filter(other => other !== person) : [...marked, person];
  renderDialog();
}

function highlightPerson(event) {
  const rank = event.target.closest("[data-rank]")?.dataset.rank;
  for (const element of getElement("content").querySelectorAll("[data-rank]")) {
    element.classList.toggle("pointed", element.dataset.rank === rank);
  }
}

getElement("content").onpointerover = highlightPerson;
getElement("content").addEventListener("focusin", highlightPerson);
getElement("content").onclick = event => {
  const person = current.ranked[event.target.closest("[data-rank]")?.dataset.rank - 1];
  if (!person) return;
  if (!isReviewing()) {
    highlightPerson(event);
    getElement("rows").querySelector(".pointed").scrollIntoView({block: "nearest"});
  } else if (event.shiftKey || selectedPeople) {
    togglePerson(person);
  } else {
    saveLabel([person], event);
  }
};
getElement("edit").onclick = () => navigateTo({review: 1}, {replace: true});
getElement("confirm").onclick = event => saveLabel(selectedPeople ?? labelOf(current) ?? current.ranked.slice(0, 1), event);
getElement("nobody").onclick = event => saveLabel([], event);
getElement("several").onclick = () => {
  selectedPeople = selectedPeople ? null : labelOf(current) ?? [];
  renderDialog();
};
getElement("clear").onclick = event => {
  if (event.detail > 1) return;
  setLabel(current, null);
  showMessage(`Cleared the answer for ${current.image}.`);
  selectedPeople = null;
  render();
};
for (const button of document.querySelectorAll(".undo")) {
  button.onclick = event => {
    if (event.detail > 1) return;
    const prediction = undoLabel();
    showMessage(`Undid the change to ${prediction.image}.`);
    selectedPeople = null;
    navigateTo({photo: getImageId(prediction), review: 1}, current ? {replace: true} : {canGoBack: true});
  };
}
getElement("back").onclick = () => showImage(findNeighbor(-1) ?? current);
getElement("skip").onclick = () => showImage(findNeighbor(1));
getElement("close").onclick = closeImage;
// A focused button would receive the next Enter, and repeat its action on another image.
getElement("detail").onmousedown = event => {
  if (event.target.closest("button")) event.preventDefault();
};
getElement("detail").onkeydown = event => {
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  const key = event.key.toLowerCase();
  const button = getElement(hasModifier ? key === "z" && "undo" : BUTTON_IDS_BY_KEY[key]);
  const activatesButton = event.key === "Enter" && event.target.matches("button");
  if (!button || button.hidden || activatesButton) return;
  event.preventDefault();
  if (!event.repeat) button.click();
};
// A phone's back gesture closes a dialog by itself.
getElement("detail").onclose = () => current && !getElement("detail").open && closeImage();
