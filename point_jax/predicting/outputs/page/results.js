// The predictions in SHARDS, from each data.js, and the views that sort and filter them.
"use strict";

const PREDICTIONS = SHARDS.flatMap(shard => shard.lines);
const PHOTOS = PREDICTIONS.filter(prediction => !prediction.error);
const ERRORS = PREDICTIONS.filter(prediction => prediction.error);
const TIMELINES = new Map(SHARDS.flatMap(shard => shard.timelines ?? []));

for (const prediction of PREDICTIONS) {
  if ("frame" in prediction) {
    Object.assign(prediction, {video: prediction.image, image: `${prediction.image} at ${prediction.time.toFixed(2)} s`});
  }
  prediction.ranked = [...(prediction.people ?? [])].sort((a, b) => a.rank - b.rank);
  // An overridden image has no margin, as the model's scores no longer decide it.
  if (prediction.ranked.length > 1 && !prediction.overridden) prediction.margin = prediction.ranked[0].score - prediction.ranked[1].score;
}

const SORTED_BY_MARGIN = PHOTOS.filter(prediction => "margin" in prediction).sort((a, b) => a.margin - b.margin);
const WITHOUT_MARGIN = [...PHOTOS.filter(prediction => !("margin" in prediction)), ...ERRORS];
const VIEWS = {
  all: {name: "all, in order", getPredictions: () => [...PHOTOS, ...ERRORS]},
  unsure: {name: "least certain first", getPredictions: () => [...SORTED_BY_MARGIN, ...WITHOUT_MARGIN]},
  sure: {name: "most certain first", getPredictions: () => [...SORTED_BY_MARGIN].reverse().concat(WITHOUT_MARGIN)},
  reviewed: {name: "only the reviewed", getPredictions: () => PHOTOS.filter(labelOf)},
  empty: {name: "only those with nobody", getPredictions: () => PHOTOS.filter(prediction => !prediction.people.length)},
  errors: {name: "only errors", getPredictions: () => ERRORS},
};

function filterPredictions(view, query) {
  const normalizeText = text => text.normalize().toLowerCase();
  const normalizedQuery = normalizeText(query.trim());
  const getSearchTexts = prediction => [prediction.image, ...prediction.ranked.map(person => person.id ?? "")];
  const predictions = VIEWS[view].getPredictions();
  const matchesQuery = text => normalizeText(text).includes(normalizedQuery);
  return normalizedQuery ? predictions.filter(prediction => getSearchTexts(prediction).some(matchesQuery)) : predictions;
}

// In a crowd every score is small, so those keep three significant digits.
function formatScore(score) {
  if (score >= 0.1 || score === 0) return score.toFixed(3);
  return score < 1e-4 ? score.toExponential(2) : score.toPrecision(3);
}
