// Starts the page. The server blocks Gradio's route for static files, so the sources arrive as props.

const RELATIVE_IMPORT = / from "\.\/([\w-]+\.js)";$/gm;

/**
 * Link the modules through blob URLs, and run the classic scripts with the exports of index.js.
 * @param {HTMLElement} element
 * @param {{module_sources: Record<string, string>, script: string}} props
 */
export async function startPage(element, { module_sources: sources, script }) {
  /** @type {Record<string, string>} */
  const urls = {};

  /**
   * @param {string} name
   * @returns {string}
   */
  function getModuleUrl(name) {
    if (!urls[name]) {
      const source = sources[name].replace(RELATIVE_IMPORT, (_, imported) => ` from "${getModuleUrl(imported)}";`);
      urls[name] = URL.createObjectURL(new Blob([source, `\n//# sourceURL=${name}`], { type: "text/javascript" }));
    }
    return urls[name];
  }

  new Function("element", "modules", script)(element, await import(getModuleUrl("index.js")));
}
