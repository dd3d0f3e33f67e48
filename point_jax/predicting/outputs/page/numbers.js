// Positions each person's number beside their box, where it covers no face and no other number.
"use strict";

const MIN_BODY_RATIO = 1.6;  // of height to width
const MIN_BODY_PIXELS = 48;  // a number could hide all of a smaller box

function observeFrameSize(frame, prediction) {
  const observer = new ResizeObserver(() => frame.isConnected ? positionNumbers(frame, prediction) : observer.disconnect());
  observer.observe(frame);
}

// Returns a face box unchanged, or the top center of a body box.
function estimateFace([left, top, right, bottom]) {
  const width = right - left;
  if (bottom - top < Math.max(MIN_BODY_RATIO * width, MIN_BODY_PIXELS)) return [left, top, right, bottom];
  return [left + 0.2 * width, top, right - 0.2 * width, top + 0.8 * width];
}

function intersects(first, second) {
  return first[0] < second[2] && second[0] < first[2] && first[1] < second[3] && second[1] < first[3];
}

// A number with no free position is shown only while its person is highlighted.
function positionNumbers(frame, prediction) {
  const {width: frameWidth, height: frameHeight} = frame.getBoundingClientRect();
  const boxes = prediction.ranked.map(person => person.box.map(side => side * frameWidth / prediction.width));
  const faces = boxes.map(estimateFace);
  const numbers = [...frame.querySelectorAll(".number")];
  const sizes = numbers.map(number => number.getBoundingClientRect());
  const occupied = [];
  numbers.forEach((number, index) => {
    const [left, top, right, bottom] = boxes[index];
    const {width, height} = sizes[index];
    const corners = [
      [left, top - height - 1], [right - width, top - height - 1], [left, bottom + 1], [left - width - 1, top], [right + 1, top],
      [left, bottom - height],
    ];
    const areas = corners.map(corner => {
      const x = Math.max(Math.min(corner[0], frameWidth - width), 0), y = Math.max(Math.min(corner[1], frameHeight - height), 0);
      return [x, y, x + width, y + height];
    }).map(area => ({area, isOccupied: occupied.some(other => intersects(area, other))}));
    const coversFace = area => faces.some(face => intersects(area, face) && isFaceSmall(face, area));
    const free = areas.find(({area, isOccupied}) => !isOccupied && !coversFace(area));
    const isShown = Boolean(free) || index === 0;
    const {area} = free ?? areas[0];
    Object.assign(number.style, {left: `${area[0]}px`, top: `${area[1]}px`});
    number.classList.toggle("covering", !isShown);
    if (isShown) occupied.push(area);
  });
}

// A number may overlap a face that is many times its height.
function isFaceSmall(face, area) {
  return face[3] - face[1] < 8 * (area[3] - area[1]);
}
