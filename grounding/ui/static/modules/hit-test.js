// Decides whether a drag on a small box moves it. Its resize handles would otherwise cover all of it.

/** In CSS pixels. A box is small if a side is under `smallSide`, and then counts as at least `minSide` wide. */
const TOUCH_SIZES = { smallSide: 48, minSide: 28 };
const MOUSE_SIZES = { smallSide: 16, minSide: 0 };

/**
 * @param {{left: number, top: number, width: number, height: number}} bounds The box, in the viewport.
 * @param {{clientX: number, clientY: number, pointerType: string}} pointer
 */
export function isInsideSmallBox({ left, top, width, height }, { clientX, clientY, pointerType }) {
  const { smallSide, minSide } = pointerType === "touch" ? TOUCH_SIZES : MOUSE_SIZES;
  return (
    Math.min(width, height) < smallSide &&
    Math.abs(clientX - left - width / 2) <= Math.max(width, minSide) / 2 &&
    Math.abs(clientY - top - height / 2) <= Math.max(height, minSide) / 2
  );
}
