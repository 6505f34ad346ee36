// The way to the server: Gradio's upload route and its queue.
// Gradio's own events are not used, since they reload the page when the connection drops.

const config = window.gradio_config;
// Relative to the page: behind a reverse proxy, `config.root` can have the wrong scheme, host, port or path.
const API = new URL(`.${config.api_prefix}`, location.origin + location.pathname).href;
const SILENCE_MS = 40_000; // Gradio sends a heartbeat every 15 s.

/** Sending the same again would not help. Any other error means that it might. */
class Refusal extends Error {}
class Busy extends Error {}

const paths = new WeakMap(); // Of files on the server, which keeps them only for a while.
const idleSessions = []; // A request has a session, and so a stream, to itself. Gradio remembers each one.

/** Calls `giveUp` unless `heard` is called often enough, until `end`. */
function watchdog(giveUp) {
  let timer;
  const end = () => clearTimeout(timer);
  const heard = () => {
    end();
    timer = setTimeout(giveUp, SILENCE_MS);
  };
  heard();
  return { heard, end };
}

function checkStatus(status) {
  if (status === 413) throw new Refusal("That is more than the server takes at once.");
  if (status === 429 || status === 503) throw new Busy();
  if (status === 0 || status === 408 || status >= 500) throw new Error("No answer.");
  if (status >= 400) throw new Refusal("The server turned that down. Reloading the page may help.");
}

/** The message as JSON, with what `name` gives for each file in it. */
const withFilesAs = (name, message) => JSON.stringify(message, (_, part) => (part instanceof Blob ? name(part) : part));

/** Unlike `fetch`, XMLHttpRequest tells how far it has come. */
async function sendFile(file, signal, onProgress) {
  signal.throwIfAborted();
  const [request, form] = [new XMLHttpRequest(), new FormData()];
  const silence = watchdog(() => request.abort());
  signal.addEventListener("abort", () => request.abort());
  request.upload.onprogress = ({ loaded, total }) => {
    silence.heard();
    onProgress(loaded / total);
  };
  form.append("files", file, "photograph");
  request.open("POST", `${API}/upload`);
  await new Promise((done) => {
    request.onloadend = done;
    request.send(form);
  });
  silence.end();
  checkStatus(request.status);
  paths.set(file, JSON.parse(request.responseText)[0]);
}

/** On a Space, the Hub's page round this one names the visitor whose ZeroGPU quota a request uses. */
function quotaHeaders(signal) {
  if (!window.supports_zerogpu_headers) return {}; // Gradio sets it once that page has answered.
  return new Promise((resolve, reject) => {
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = ({ data }) => resolve(data);
    signal.addEventListener("abort", reject);
    window.parent.postMessage("zerogpu-headers", "https://huggingface.co", [port2]);
  });
}

/** Gradio's log and error messages are HTML. `DOMParser` runs no script and loads no resource. */
const convertHtmlToText = (html) => new DOMParser().parseFromString(html, "text/html").body.textContent;

/** One trip through the queue. Gives the message that ends it. `onLog` receives each `log` message's text. */
async function queued(name, message, signal, onLog) {
  const session = idleSessions.pop() ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
  const line = new AbortController();
  const silence = watchdog(() => line.abort());
  const endpoint = config.dependencies.find((dependency) => dependency.api_name === name);
  try {
    const joined = await fetch(`${API}/queue/join${location.search}`, {
      method: "POST",
      headers: { "Content-Type": "application/json", "x-gradio-user": "app", ...(await quotaHeaders(line.signal)) },
      body: withFilesAs((file) => paths.get(file), { fn_index: endpoint.id, data: [message], session_hash: session }),
      signal: line.signal,
    });
    checkStatus(joined.status);
    // `signal` waits until the stream is open, because closing that is what takes a request off the queue.
    const stream = await fetch(`${API}/queue/data?session_hash=${session}`, { signal: line.signal });
    checkStatus(stream.status);
    let partialLine = "";
    let last;
    const write = (piece) => {
      silence.heard();
      const rows = piece.split("\n");
      rows[0] = partialLine + rows[0];
      partialLine = rows.pop();
      for (const row of rows.filter((row) => row.startsWith("data:"))) {
        const event = JSON.parse(row.slice(5));
        if (event.msg === "log" && event.visible) onLog(convertHtmlToText(event.log));
        if (event.msg === "process_completed") last = event;
      }
    };
    await stream.body.pipeThrough(new TextDecoderStream()).pipeTo(new WritableStream({ write }), { signal });
    if (!last) throw new Error("The stream ended early.");
    idleSessions.push(session);
    return last;
  } finally {
    silence.end();
  }
}

/** The reply of the endpoint `name` in page.py. The message's files are uploaded first, if the server lacks them. */
async function call(name, message, signal, onProgress, onLog, again = false) {
  const files = new Set();
  withFilesAs((file) => files.add(file), message);
  const lacking = [...files].filter((file) => !paths.has(file));
  for (const [done, file] of lacking.entries()) {
    await sendFile(file, signal, (share) => onProgress((done + share) / lacking.length));
  }
  const { success, output } = await queued(name, message, signal, onLog);
  if (!success) {
    const words = convertHtmlToText(output?.error ?? ""); // ZeroGPU's.
    throw new Refusal(words || "The server failed on that. Try again, or try another photograph.");
  }
  const [reply] = output.data;
  const gone = [...files].filter((file) => reply.gone?.includes(paths.get(file)));
  if (gone.length && !again) {
    for (const file of gone) paths.delete(file);
    return call(name, message, signal, onProgress, onLog, true);
  }
  if (reply.refusal) throw new Refusal(reply.refusal);
  return reply;
}
