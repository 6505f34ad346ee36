// The page never sends a request: it says what it needs, anew after every change of the state.
// What is newly needed is fetched, and what is no longer needed is stopped. A reply is filed under the
// message that asked for it, so a late one cannot show under a later action.

const PAUSES_S = [1, 2, 4, 8, 15, 30]; // Between tries over a broken link.
const MOST_KEPT = 40;

/** Each has `value` once it is met, `error` once it has failed, and `trouble` while the link is broken. */
const needs = new Map(); // The least recently needed first.
let needed = new Set();
const serials = new WeakMap();
let serial = 0;

/** The same for two messages that say the same. */
const keyOf = (message) => withFilesAs((file) => serials.get(file) ?? serials.set(file, ++serial).get(file), message);

/**
 * The reply of the endpoint `name`. `doing` is shown while it is pending, and `delay` lets a moving control come
 * to rest. With `keep: false`, the value is dropped once it is not needed.
 */
function need(name, message, { doing, delay = 0, keep = true } = {}) {
  const key = keyOf([name, message]);
  let entry = needs.get(key);
  if (!entry) {
    entry = { name, keep, stop: new AbortController() };
    pursue(entry, message, delay);
  }
  needs.delete(key);
  needs.set(key, entry);
  needed.add(Object.assign(entry, { doing }));
  return entry;
}

async function pursue(entry, message, delay) {
  const { signal } = entry.stop;
  const onProgress = (share) => {
    entry.share = share;
    update();
  };
  const onLog = (text) => {
    entry.log = text;
    update();
  };
  for (const pause of [delay, ...PAUSES_S.map((seconds) => 1000 * seconds)]) {
    await new Promise((done) => setTimeout(done, pause));
    if (signal.aborted) return;
    try {
      entry.value = await call(entry.name, message, signal, onProgress, onLog);
      entry.trouble = null;
    } catch (error) {
      entry.error = error instanceof Refusal ? error.message : null;
      entry.trouble = entry.error ? null : error instanceof Busy ? "The server is busy." : "The server cannot be reached.";
    }
    entry.log = null; // A log message applies to one attempt.
    if (signal.aborted) return;
    update();
    if (!entry.trouble) return;
  }
  entry.error = entry.trouble;
  update();
}

function forget(test) {
  for (const [key, entry] of needs) {
    if (!test(entry)) continue;
    entry.stop.abort();
    needs.delete(key);
  }
}

/** Runs `state`'s say on what is needed, and gives the needs of this round. */
function gatherNeeds(say) {
  needed = new Set();
  say();
  forget((entry) => !needed.has(entry) && !(entry.value && entry.keep && needs.size <= MOST_KEPT));
  return [...needed];
}
