// Draws each video's timeline: the top-ranked track in each time span.
"use strict";

function formatTime(seconds) {
  const tenths = Math.round(10 * seconds);
  return `${Math.floor(tenths / 600)}:${(tenths % 600 / 10).toFixed(1).padStart(4, "0")}`;
}

function formatSpan({start, end}) {
  return `${formatTime(start)}–${formatTime(end)}`;
}

// Returns a lane for each id, and a list of the same spans. `onOpen` is called with a span's frame.
function drawTimeline(video, spans, onOpen) {
  const frames = PHOTOS.filter(prediction => prediction.video === video);
  const duration = spans.at(-1).end || 1;
  const lanes = new Map(), items = [];
  let frameIndex = 0;
  for (const span of spans) {
    while (frames[frameIndex + 1]?.time <= span.start) frameIndex += 1;
    const frame = frames[frameIndex];
    const name = span.id === null ? "nobody" : `id ${span.id}`;
    const title = `${formatSpan(span)}: ${name}`;
    const bar = createElement("button", {className: "span", title, ariaLabel: title, onclick: () => onOpen(frame)});
    Object.assign(bar.style, {left: formatPercent(span.start / duration), width: formatPercent((span.end - span.start) / duration)});
    if (!lanes.has(name)) {
      const person = span.id !== null && frame.picture && frame.ranked[0];
      const label = createElement("span", {className: "lane-name"}, person ? drawCloseUp(frame, person) : "", name);
      lanes.set(name, [label, createElement("span", {className: "lane"})]);
    }
    lanes.get(name)[1].append(bar);
    items.push(createElement("li", {}, title));
  }
  const list = createElement("ul", {});
  for (const item of items) list.append(item);
  return createElement(
    "section", {className: "timeline"},
    createElement("h2", {}, `Who is first in ${video}, ${formatSpan({start: 0, end: spans.at(-1).end})}`),
    createElement("div", {className: "lanes"}, ...[...lanes.values()].flat()),
    createElement("details", {}, createElement("summary", {}, "From when to when"), list),
  );
}
