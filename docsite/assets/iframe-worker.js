// Browsers refuse to start a Web Worker from a file: URL, so the search worker's script runs in a hidden iframe there.
if (location.protocol === "file:") {
  window.Worker = class {
    #frame = document.createElement("iframe");
    #script = document.createElement("script");
    #loaded = new Promise((resolve) => (this.#script.onload = resolve));

    constructor(url) {
      this.#frame.hidden = true;
      document.body.append(this.#frame);
      this.#frame.contentWindow.postMessage = (data) => this.onmessage?.({ data });
      this.#script.onerror = (event) => this.onerror?.(event);
      this.#script.src = url;
      this.#frame.contentDocument.head.append(this.#script);
    }

    async postMessage(data) {
      await this.#loaded;
      this.#frame.contentWindow?.dispatchEvent(new MessageEvent("message", { data: structuredClone(data) }));
    }

    terminate() {
      this.#frame.remove();
    }
  };
}
